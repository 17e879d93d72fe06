"""Tables and plots, computed from run directories only."""
