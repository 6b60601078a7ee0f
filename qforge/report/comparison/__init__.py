"""Many builds side by side, from their JSON records alone."""
