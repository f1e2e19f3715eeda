"""Other systems' Prometheus series and routes: Determined's and CPE's."""
