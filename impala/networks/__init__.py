"""Torsos, the recurrent core, action distributions and heads."""
