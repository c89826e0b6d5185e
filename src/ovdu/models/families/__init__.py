"""What each family of towers calls its parts. None of them has a forward pass here."""
