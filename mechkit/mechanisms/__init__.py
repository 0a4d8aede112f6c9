"""What a transformation is: its parameters, how it acts and how it composes."""
