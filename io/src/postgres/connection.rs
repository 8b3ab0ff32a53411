//! Opens SQL and replication connections, and classifies the server's errors as transient,
//! permanent or caused by one row.
//!
//! A transient error (`Error::failed`, `Address::unreachable`) is retried, and a permanent error
//! (`permanent_error`, `Error::refused`) is not. A row that causes an error can be set aside as a
//! dead letter.

use std::net::IpAddr;
use std::path::PathBuf;

use panewise_sdk::{BoxError, Error, ErrorKind, Result};
use pgwire_replication::tls::rustls::maybe_upgrade_to_tls;
use pgwire_replication::{PgWireError, ReplicationConfig, SslMode, TlsConfig};
use tokio::net::TcpStream;
use tokio_postgres::{Client, Config, NoTls};

use crate::service::{Address, UrlSyntax, client_name, configure_socket, permanent_error};

/// The syntax of PostgreSQL URLs.
pub(super) static POSTGRES: UrlSyntax = UrlSyntax {
    schemes: &["postgres", "postgresql"],
    default_port: 5432,
    options: Some(&["sslmode", "sslrootcert", "sslcert", "sslkey"]),
};

/// The settings of every session. Values are read as text, whose format must not depend on the
/// server's configuration.
const SESSION_SETTINGS: &str = "SET DateStyle = ISO; SET TimeZone = UTC; \
    SET IntervalStyle = iso_8601; SET bytea_output = hex; SET extra_float_digits = 3; \
    SET standard_conforming_strings = on";

/// The prefixes of the SQLSTATE codes of transient errors.
const TRANSIENT_STATES: [&str; 7] = [
    "08",    // The connection has failed.
    "40",    // The transaction was rolled back, as after a deadlock.
    "53",    // The server lacks resources.
    "55006", // An object, such as a replication slot, is in use.
    "55P03", // A lock is not available.
    "57P0",  // The server is shutting down or starting.
    "25006", // The server is a read-only standby.
];

/// The prefixes of the SQLSTATE codes of errors that a single row causes.
const BAD_ROW_STATES: [&str; 5] = [
    "22",    // A value is invalid.
    "23",    // The row violates a constraint.
    "44",    // The row violates a view's check option.
    "54000", // The row is too large.
    "P0001", // A trigger has raised an exception.
];

/// The advice for a row that violates a foreign key. The sink's `Loader`, which copies rows into
/// the table, recognizes such rows by this text, and tries them again after the other rows.
pub(super) const FOREIGN_KEY_HELP: &str = "add the row that it refers to, or drop the foreign key";

/// Returns the TLS settings that the URL asks for.
fn tls_config(address: &Address) -> Result<TlsConfig> {
    let (host, _) = address.endpoint();
    let is_local = host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    let mode = match address.option("sslmode") {
        None if is_local && address.option("sslrootcert").is_none() => SslMode::Disable,
        Some("disable") => SslMode::Disable,
        Some("verify-ca") => SslMode::VerifyCa,
        None | Some("require" | "verify-full") => SslMode::VerifyFull,
        Some(other) => {
            return Err(
                Error::refused("invalid_url", format_args!("the URL has sslmode={other}"))
                    .help("give verify-full, verify-ca or disable"),
            );
        }
    };
    let path = |option| address.option(option).map(PathBuf::from);
    Ok(TlsConfig {
        mode,
        ca_pem_path: path("sslrootcert"),
        // Without this, the library rejects a host that is an IP address, although a certificate
        // may be issued for one.
        sni_hostname: Some(host.into()),
        client_cert_pem_path: path("sslcert"),
        client_key_pem_path: path("sslkey"),
    })
}

/// The login details from a URL, with the defaults filled in.
struct Login<'a> {
    user: &'a str,
    password: String,
    database: &'a str,
}

impl<'a> Login<'a> {
    fn new(address: &'a Address) -> Self {
        let user = address.user.as_deref().unwrap_or("postgres");
        let password = address
            .password
            .clone()
            .or_else(|| std::env::var("PGPASSWORD").ok());
        let database = if address.path.is_empty() {
            user
        } else {
            &address.path
        };
        Self {
            user,
            password: password.unwrap_or_default(),
            database,
        }
    }
}

/// Opens a connection for SQL.
pub(super) async fn connect(address: &Address) -> Result<Client> {
    address.with_timeout(connect_without_timeout(address)).await
}

async fn connect_without_timeout(address: &Address) -> Result<Client> {
    let (host, port) = address.endpoint();
    let login = Login::new(address);
    let socket = TcpStream::connect((host, port))
        .await
        .and_then(configure_socket)
        .map_err(|error| address.unreachable(error))?;
    // The replication library sets up TLS, so that both kinds of connection behave alike.
    let socket = maybe_upgrade_to_tls(socket, &tls_config(address)?, host)
        .await
        .map_err(|error| replication_error(address, error))?;
    // The socket already has any TLS, so `tokio_postgres` must not set up its own.
    let mut config = Config::new();
    config
        .user(login.user)
        .password(login.password)
        .dbname(login.database)
        .application_name(client_name())
        .ssl_mode(tokio_postgres::config::SslMode::Disable);
    let to_error = |error| sql_error(address, error);
    let (client, connection) = config.connect_raw(socket, NoTls).await.map_err(to_error)?;
    tokio::spawn(connection);
    client
        .batch_execute(SESSION_SETTINGS)
        .await
        .map_err(to_error)?;
    Ok(client)
}

/// Returns the configuration for a logical replication connection.
pub(super) fn replication_config(
    address: &Address,
    slot: &str,
    publication: &str,
) -> Result<ReplicationConfig> {
    let (host, port) = address.endpoint();
    let Login {
        user,
        password,
        database,
    } = Login::new(address);
    // This turns `SET a = b;` into the startup option `-c a=b`.
    let options = SESSION_SETTINGS
        .replace("SET ", "-c ")
        .replace(" = ", "=")
        .replace(';', "");
    Ok(
        ReplicationConfig::new(host, user, password, database, slot, publication)
            .with_port(port)
            .with_tls(tls_config(address)?)
            .with_options(options)
            .with_application_name(client_name()),
    )
}

fn has_prefix(state: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| state.starts_with(prefix))
}

/// Joins the parts of a server's message that are present.
fn join_message(parts: &[Option<&str>]) -> String {
    let parts: Vec<_> = parts.iter().flatten().copied().collect();
    parts.join("; ")
}

/// Returns a transient or a permanent error, depending on the SQLSTATE code `state`.
fn error_for_state(address: &Address, state: &str, message: &str) -> Error {
    let cause = format!("{address} says: {message}");
    if has_prefix(state, &TRANSIENT_STATES) {
        return Error::failed(cause).help("check that the server is running");
    }
    // 28P01 and 28000 are failed logins, 3D000 is an unknown database, and 42501 is a missing
    // privilege.
    permanent_error(cause).help(match state {
        "28P01" | "28000" | "3D000" => "check the user, the password and the database in the URL",
        "42501" => "give the user that right",
        _ => "correct that, and run the job again",
    })
}

/// Converts an error of the SQL client.
pub(super) fn sql_error(address: &Address, error: tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        return address.unreachable(Error::from(BoxError::from(error)));
    };
    let message = join_message(&[
        Some(reported.message()),
        reported.detail(),
        reported.where_(),
        reported.hint(),
    ]);
    error_for_state(address, reported.code().code(), &message)
}

/// Converts an error from a statement that writes rows. If the server has rejected a row, the error
/// has the kind `BadRecord`.
pub(super) fn write_error(address: &Address, error: tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        return sql_error(address, error);
    };
    let state = reported.code().code();
    // A row that violates row-level security has the same SQLSTATE as a missing privilege.
    let violates_policy = reported.routine() == Some("ExecWithCheckOptions");
    if !violates_policy && !has_prefix(state, &BAD_ROW_STATES) {
        return sql_error(address, error);
    }
    // The context is "COPY t, line 3, column c: …". The line number is dropped, because the user
    // has never seen the statement.
    let column = reported.where_().and_then(|context| {
        let start = context.find(", column ")? + ", ".len();
        Some(&context[start..])
    });
    let message = join_message(&[Some(reported.message()), reported.detail(), column]);
    // 23505 is the violation of a unique index, and 23503 that of a foreign key.
    Error::new(ErrorKind::BadRecord, message).help(match state {
        "23505" => {
            "delete the row that is in the way or drop the index, or for keys that repeat use `upserts`"
        }
        "23503" => FOREIGN_KEY_HELP,
        _ => "change the table so that it takes the row",
    })
}

/// Converts an error of the replication client.
pub(super) fn replication_error(address: &Address, error: PgWireError) -> Error {
    match error {
        PgWireError::Server(message) => {
            let state = message.rsplit_once("(SQLSTATE ").map_or("", |(_, state)| state.trim_end_matches(')'));
            error_for_state(address, state, &message)
        }
        // 28P01 is the SQLSTATE for a wrong password.
        PgWireError::Auth(_) => error_for_state(address, "28P01", &error.to_string()),
        PgWireError::Tls(_) => address.unreachable(error).help(
            "name the server's authority with ?sslrootcert=FILE, or do without TLS with ?sslmode=disable",
        ),
        PgWireError::MessageTooLarge { .. } => permanent_error(error),
        other => address.unreachable(other),
    }
}

/// Quotes a name as an SQL identifier.
pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
