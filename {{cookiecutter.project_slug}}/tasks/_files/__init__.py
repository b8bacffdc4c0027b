"""Reading users' CSV files, and caching what is made of them. No task, but shared by several."""
