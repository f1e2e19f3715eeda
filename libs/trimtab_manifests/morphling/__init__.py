"""Morphling's kinds. `manifest` reads one, `objects` builds its trials, `status` reports them."""
