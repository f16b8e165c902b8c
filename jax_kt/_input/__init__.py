"""From the containers that users have to validated points, and from indices back."""
