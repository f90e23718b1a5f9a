"""A stored model in use: predicting, generating, embedding and filling masks."""
