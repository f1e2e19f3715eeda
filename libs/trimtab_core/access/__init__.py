"""The tokens, passwords and sign-in links that an installation makes."""
