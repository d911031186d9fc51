"""Results as text, JSON, SARIF, HTML and plots."""
