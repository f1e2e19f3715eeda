"""Other systems' wire protocols: CPE's parser, Morphling's storage, and `suggestion/`."""
