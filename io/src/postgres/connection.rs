//! Connects, for SQL and for replication alike, and tells the errors that may pass from those that will not.

use std::path::PathBuf;

use panewise_sdk::{BoxError, Error, ErrorKind, Result};
use pgwire_replication::tls::rustls::maybe_upgrade_to_tls;
use pgwire_replication::{PgWireError, ReplicationConfig, SslMode, TlsConfig};
use tokio::net::TcpStream;
use tokio_postgres::{Client, Config, NoTls};

use crate::service::{Address, Dialect, keep_alive, program, refused};

pub(super) static POSTGRES: Dialect = Dialect {
    schemes: &["postgres", "postgresql"],
    port: 5432,
    options: Some(&["sslmode", "sslrootcert", "sslcert", "sslkey"]),
};

/// Values are read as text, whose form must not depend on the server's settings.
const SETTINGS: &str = "SET DateStyle = ISO; SET TimeZone = UTC; SET IntervalStyle = iso_8601; SET bytea_output = hex; \
                        SET extra_float_digits = 3; SET standard_conforming_strings = on";

/// The starts of the SQLSTATEs that may pass: connections, deadlocks, resources, a slot or a lock in use, a shutdown, and a standby.
const PASSING: [&str; 7] = ["08", "40", "53", "55006", "55P03", "57P0", "25006"];

/// The starts of the SQLSTATEs that one row causes: its data, a constraint, a view's check, its size, and a trigger's exception.
const ABOUT_A_ROW: [&str; 5] = ["22", "23", "44", "54000", "P0001"];

/// The advice for a row that breaks a foreign key.
pub(super) const ADD_REFERENCED_ROW: &str =
    "add the row that it refers to, or drop the foreign key";

fn tls(address: &Address) -> Result<TlsConfig> {
    let host = address.endpoint().0;
    let is_local = host == "localhost"
        || host
            .parse::<std::net::IpAddr>()
            .is_ok_and(|ip| ip.is_loopback());
    let mode = match address.option("sslmode") {
        None if is_local && address.option("sslrootcert").is_none() => SslMode::Disable,
        Some("disable") => SslMode::Disable,
        Some("verify-ca") => SslMode::VerifyCa,
        None | Some("require" | "verify-full") => SslMode::VerifyFull,
        Some(other) => {
            return Err(
                Error::refused("invalid_url", format_args!("its URL has sslmode={other}"))
                    .help("give verify-full, verify-ca or disable"),
            );
        }
    };
    let [ca_pem_path, client_cert_pem_path, client_key_pem_path] =
        ["sslrootcert", "sslcert", "sslkey"]
            .map(|option| address.option(option).map(PathBuf::from));
    // Without this name the library refuses an IP address, which a certificate may well have.
    Ok(TlsConfig {
        mode,
        ca_pem_path,
        sni_hostname: Some(host.into()),
        client_cert_pem_path,
        client_key_pem_path,
    })
}

/// The user, the password and the database.
fn login(address: &Address) -> (&str, String, &str) {
    let user = address.user.as_deref().unwrap_or("postgres");
    let password = address
        .password
        .clone()
        .or_else(|| std::env::var("PGPASSWORD").ok());
    (
        user,
        password.unwrap_or_default(),
        if address.path.is_empty() {
            user
        } else {
            &address.path
        },
    )
}

pub(super) async fn connect(address: &Address) -> Result<Client> {
    address
        .in_time(async {
            let (endpoint, (user, password, database)) = (address.endpoint(), login(address));
            let socket = TcpStream::connect(endpoint)
                .await
                .and_then(keep_alive)
                .map_err(|error| address.unreachable(error))?;
            let socket = maybe_upgrade_to_tls(socket, &tls(address)?, endpoint.0).await;
            let socket = socket.map_err(|error| explain_replication(address, error))?;
            let mut config = Config::new();
            config
                .user(user)
                .password(password)
                .dbname(database)
                .application_name(program());
            config.ssl_mode(tokio_postgres::config::SslMode::Disable);
            let (client, connection) = config
                .connect_raw(socket, NoTls)
                .await
                .map_err(|error| explain(address, error))?;
            tokio::spawn(connection);
            client
                .batch_execute(SETTINGS)
                .await
                .map_err(|error| explain(address, error))?;
            Ok(client)
        })
        .await
}

pub(super) fn replication(
    address: &Address,
    slot: &str,
    publication: &str,
) -> Result<ReplicationConfig> {
    let ((host, port), (user, password, database)) = (address.endpoint(), login(address));
    let options = SETTINGS
        .replace("SET ", "-c ")
        .replace(" = ", "=")
        .replace(';', "");
    let config =
        ReplicationConfig::new(host, user, password, database, slot, publication).with_port(port);
    Ok(config
        .with_tls(tls(address)?)
        .with_options(options)
        .with_application_name(program()))
}

fn by_state(address: &Address, state: &str, message: String) -> Error {
    let cause = format!("{address} says: {message}");
    match state {
        _ if PASSING.iter().any(|start| state.starts_with(start)) => {
            Error::failed(cause).help("check that the server is running")
        }
        "28P01" | "28000" | "3D000" => {
            refused(cause).help("check the user, the password and the database in the URL")
        }
        "42501" => refused(cause).help("give the user that right"),
        _ => refused(cause).help("correct that, and run the job again"),
    }
}

pub(super) fn explain(address: &Address, error: tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        return address.unreachable(Error::from(BoxError::from(error)));
    };
    let parts = [
        Some(reported.message()),
        reported.detail(),
        reported.where_(),
        reported.hint(),
    ];
    by_state(
        address,
        reported.code().code(),
        Vec::from_iter(parts.into_iter().flatten()).join("; "),
    )
}

/// The same for a statement that writes rows. If the server has rejected one of them, the error is of the kind `BadRecord`.
pub(super) fn explain_write(address: &Address, error: tokio_postgres::Error) -> Error {
    let Some(reported) = error.as_db_error() else {
        return explain(address, error);
    };
    let state = reported.code().code();
    // A row that row-level security turns down has the state of a missing right.
    let breaks_policy = reported.routine() == Some("ExecWithCheckOptions");
    if !breaks_policy && !ABOUT_A_ROW.iter().any(|start| state.starts_with(start)) {
        return explain(address, error);
    }
    // The line that the server names is one of a statement that the user has never seen.
    let column = reported
        .where_()
        .and_then(|place| place.find(", column ").map(|start| &place[start + 2..]));
    let parts = [Some(reported.message()), reported.detail(), column];
    let error = Error::new(
        ErrorKind::BadRecord,
        Vec::from_iter(parts.into_iter().flatten()).join("; "),
    );
    error.help(match state {
        "23505" => {
            "delete the row that is in the way or drop the index, or for keys that repeat use `upserts`"
        }
        "23503" => ADD_REFERENCED_ROW,
        _ => "change the table so that it takes the row",
    })
}

pub(super) fn explain_replication(address: &Address, error: PgWireError) -> Error {
    match error {
        PgWireError::Server(message) => by_state(
            address,
            message.rsplit_once("(SQLSTATE ").map_or("", |(_, state)| state.trim_end_matches(')')),
            message.clone(),
        ),
        PgWireError::Auth(_) => by_state(address, "28P01", error.to_string()),
        PgWireError::Tls(_) => address.unreachable(error).help(
            "name the server's authority with ?sslrootcert=FILE, or do without TLS with ?sslmode=disable",
        ),
        PgWireError::MessageTooLarge { .. } => refused(error),
        other => address.unreachable(other),
    }
}

/// A name as SQL takes it, whatever it holds.
pub(super) fn quote(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
