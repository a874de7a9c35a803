"""The methods of discovery, one module each, and the experts that they train."""
