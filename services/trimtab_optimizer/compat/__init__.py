"""Other systems' wire protocols: Morphling's, Katib's and CPE's."""
