"""Reading and splitting users' tables, and caching what is made of them. Tasks share this."""
