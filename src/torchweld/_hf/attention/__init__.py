"""How transformers models reach torchweld's attention op."""
