"""Formulas: alone, reduced, or ending another kernel."""
