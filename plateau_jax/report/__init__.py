"""What people see: progress, tables, figures and the page. Nothing here imports JAX."""
