"""The numeric family: a shared module over the common columns of tables, and a linear head per task."""
