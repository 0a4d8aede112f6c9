"""What a transformation is: its parameters, how it acts and how it composes."""

from mechkit.mechanisms import base, compose

base.Mechanism.__add__ = compose.compose
