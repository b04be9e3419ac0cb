from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table_schema="errands")
context.run_migrations()
