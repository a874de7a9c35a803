"""Encodes pictures, and keeps a frozen encoder's features."""
