"""The privileges for which the `sql` tool refuses a Postgres login."""

import asyncpg

from errands.errors import ConfigError

# Each applies to the login and to every role that it can become. $1: it is a tenant's login. $2: it may write.
_FIND_EXCESS_PRIVILEGE = """
WITH roles AS (SELECT * FROM pg_roles WHERE pg_has_role(session_user, oid, 'MEMBER'))
SELECT 'is a superuser' FROM roles WHERE rolsuper
UNION ALL SELECT 'has REPLICATION' FROM roles WHERE rolreplication
UNION ALL SELECT 'has CREATEROLE' FROM roles WHERE rolcreaterole
UNION ALL SELECT 'is in ' || rolname FROM roles
  WHERE rolname IN ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_signal_backend')
  OR $1 AND rolname IN ('pg_read_all_data', 'pg_write_all_data', 'pg_read_all_stats')
UNION ALL SELECT 'may call ' || proname FROM roles, pg_proc
  WHERE proname IN ('pg_read_file', 'pg_read_binary_file', 'pg_file_write', 'lo_import', 'lo_export',
                    'dblink_connect_u')
  AND has_function_privilege(roles.oid, pg_proc.oid, 'EXECUTE')
UNION ALL SELECT 'has BYPASSRLS' FROM roles WHERE $1 AND rolbypassrls
UNION ALL SELECT 'can SET ROLE to another login' FROM roles WHERE $1 AND rolcanlogin AND rolname <> session_user
UNION ALL SELECT 'owns ' || oid::regclass || ' and so can bypass its row-level security' FROM pg_class
  WHERE $1 AND relrowsecurity AND ($2 OR NOT relforcerowsecurity) AND relowner IN (SELECT oid FROM roles)
LIMIT 1
"""


async def check_privileges(connection: asyncpg.Connection, is_tenant_login: bool, write: bool) -> None:
    """Raise ConfigError for a privilege that neither a read-only transaction nor row-level security restricts."""
    if privilege := await connection.fetchval(_FIND_EXCESS_PRIVILEGE, is_tenant_login, write):
        scope = "its tenant's rows" if is_tenant_login else "its tables"
        raise ConfigError(
            f"the role {privilege}, which allows access beyond {scope}; use a role with table grants only"
        )
