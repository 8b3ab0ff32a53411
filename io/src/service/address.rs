//! The URL of a server, as given and as parsed. Neither form is ever displayed with its user,
//! password or options.
//!
//! `Error::refused` makes a validation error with a code, which is never retried.

use std::collections::BTreeMap;
use std::fmt;

use panewise_sdk::{Error, Result};
use percent_encoding::percent_decode_str;

use super::REQUEST_TIMEOUT;

/// The URLs that one connector accepts.
#[allow(unreachable_pub)]
pub struct UrlSyntax {
    pub(crate) schemes: &'static [&'static str],
    pub(crate) default_port: u16,
    /// The names of the allowed options, or `None` if any option is allowed.
    pub(crate) options: Option<&'static [&'static str]>,
}

/// A URL as the user gave it, which may be invalid.
#[derive(Clone)]
pub(crate) struct Url {
    text: String,
    syntax: &'static UrlSyntax,
}

/// A parsed URL: `scheme://user:password@hosts/path?options`.
#[derive(Clone)]
#[allow(unreachable_pub)]
pub struct Address {
    pub(crate) scheme: String,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    /// One or more of `host` or `host:port`, joined by commas.
    pub(crate) hosts: String,
    /// The path, without its leading slash.
    pub(crate) path: String,
    pub(crate) options: BTreeMap<String, String>,
    default_port: u16,
}

fn invalid_url(cause: impl fmt::Display) -> Error {
    Error::refused("invalid_url", format_args!("the URL {cause}"))
}

fn percent_decode(text: &str) -> Result<String> {
    percent_decode_str(text)
        .decode_utf8()
        .map(String::from)
        .map_err(|_| invalid_url("is not UTF-8"))
}

/// Splits `host:port` into the host and the port, if there is one.
fn split_port(host: &str) -> (&str, Option<&str>) {
    // The colons in `[::1]` belong to an IPv6 address.
    match host.rsplit_once(':') {
        Some((name, port)) if !host.ends_with(']') => (name, Some(port)),
        _ => (host, None),
    }
}

impl Url {
    pub(crate) fn new(url: impl Into<String>, syntax: &'static UrlSyntax) -> Self {
        Self {
            text: url.into(),
            syntax,
        }
    }

    /// Parses the URL, or fails with `invalid_url`.
    pub(crate) fn parse(&self) -> Result<Address> {
        let schemes = self.syntax.schemes;
        let (scheme, rest) = self.text.trim().split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        if !schemes.contains(&scheme.as_str()) {
            return Err(
                invalid_url("does not start with a scheme that this connector supports")
                    .help(format_args!("start it with {}://", schemes.join(":// or "))),
            );
        }
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let has_bad_port = |host| {
            let (_, port) = split_port(host);
            port.is_some_and(|port| port.parse::<u16>().is_err())
        };
        // An `@` after the host and a bad port are both signs of an unescaped password, which must
        // not be displayed as the host.
        if rest.contains('@') || hosts.split(',').any(has_bad_port) {
            return Err(invalid_url("has a port that is not a number, or an `@` after its host").help(
                "within a password or an option, write `@` as %40, `/` as %2F, `?` as %3F and `&` as %26",
            ));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let options = self.parse_options(query)?;
        let (user, password) = match login.split_once(':') {
            Some((user, password)) => (user, Some(password)),
            None => (login, None),
        };
        Ok(Address {
            scheme,
            user: Some(percent_decode(user)?).filter(|user| !user.is_empty()),
            password: password.map(percent_decode).transpose()?,
            hosts: hosts.into(),
            path: percent_decode(path.strip_prefix('/').unwrap_or(path))?,
            options,
            default_port: self.syntax.default_port,
        })
    }

    /// Parses the part of the URL after the `?`.
    fn parse_options(&self, query: &str) -> Result<BTreeMap<String, String>> {
        let mut options = BTreeMap::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            if let Some(allowed) = self.syntax.options
                && !allowed.contains(&name)
            {
                return Err(invalid_url(format_args!("has the unknown option `{name}`"))
                    .help(format_args!("the options are: {}", allowed.join(", "))));
            }
            options.insert(name.into(), percent_decode(value)?);
        }
        Ok(options)
    }

    /// Returns the name of what the URL reads or writes on its server: the URL's path, followed by
    /// the AMQP options `queue`, `exchange` and `routing_key` if the URL has them. A job that is
    /// run again uses this text to tell whether it has the same inputs and outputs. This text stays
    /// the same when the server moves to another host. It is empty if the URL is invalid.
    pub(crate) fn resource_name(&self) -> String {
        let Ok(address) = self.parse() else {
            return String::new();
        };
        let mut parts = vec![address.path.clone()];
        for name in ["queue", "exchange", "routing_key"] {
            if let Some(value) = address.option(name) {
                parts.push(format!("{name}={value}"));
            }
        }
        parts.join(" ")
    }

    /// Returns the path, which names the input or output (such as a topic) and stays the same when
    /// the server moves. It is empty if the URL is invalid.
    pub(crate) fn path(&self) -> String {
        self.parse().map(|address| address.path).unwrap_or_default()
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.parse() {
            Ok(address) => address.to_string().fmt(f),
            Err(_) => "an invalid URL".fmt(f),
        }
    }
}

impl Address {
    /// Returns the host and the port of a URL that has a single host. The host defaults to
    /// loopback, and the port to the connector's default.
    pub(crate) fn endpoint(&self) -> (&str, u16) {
        self.endpoint_or(self.default_port)
    }

    /// Returns the host and the port as [`Self::endpoint`] does, but with another default port.
    pub(crate) fn endpoint_or(&self, default_port: u16) -> (&str, u16) {
        let (host, port) = split_port(&self.hosts);
        let host = if host.is_empty() {
            "127.0.0.1"
        } else {
            host.trim_matches(['[', ']'])
        };
        let port = port.and_then(|port| port.parse().ok());
        (host, port.unwrap_or(default_port))
    }

    /// Returns the value of an option in the URL.
    pub(crate) fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    /// Reads the file that an option names, if the URL has that option.
    pub(crate) fn read_file(&self, option: &str) -> Result<Option<Vec<u8>>> {
        let Some(path) = self.option(option) else {
            return Ok(None);
        };
        std::fs::read(path).map(Some).map_err(|error| {
            invalid_url(format_args!("names {path}, which cannot be read: {error}"))
        })
    }

    /// Returns the error for a server that cannot be reached. The error is transient, so callers
    /// may retry.
    pub(crate) fn unreachable(&self, cause: impl fmt::Display) -> Error {
        Error::failed(format_args!("cannot reach {self}: {cause}"))
            .help("check the host, the port and the TLS settings, and that the server is running")
    }

    /// Awaits a request to the server, and fails if that takes longer than [`REQUEST_TIMEOUT`].
    pub(crate) async fn with_timeout<T>(
        &self,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
            Ok(answer) => answer,
            Err(_) => Err(self.unreachable(format_args!("no answer within {REQUEST_TIMEOUT:?}"))),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.path.is_empty() { "" } else { "/" };
        write!(f, "{}://{}{slash}{}", self.scheme, self.hosts, self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static SYNTAX: UrlSyntax = UrlSyntax {
        schemes: &["x"],
        default_port: 7,
        options: Some(&["ca"]),
    };

    #[test]
    fn the_parts_of_a_url_are_decoded() {
        let address = Url::new(" X://a%2Fb:p@s:s@[::1]:9/sensors/+/#?ca=%2Fa+b", &SYNTAX)
            .parse()
            .unwrap();
        assert_eq!(
            (address.user.as_deref(), address.password.as_deref()),
            (Some("a/b"), Some("p@s:s"))
        );
        assert_eq!(
            (address.endpoint(), &*address.path, address.option("ca")),
            (("::1", 9), "sensors/+/#", Some("/a+b"))
        );
        assert_eq!(
            Url::new("x://[::1]", &SYNTAX).parse().unwrap().endpoint(),
            ("::1", 7)
        );
        assert_eq!(
            Url::new("x://:9", &SYNTAX).parse().unwrap().endpoint(),
            ("127.0.0.1", 9)
        );
    }

    #[test]
    fn a_password_is_never_shown_however_it_is_mistyped() {
        for url in [
            "x://u:secret@h",
            "u:secret@h",
            "x://u:secret",
            "x://u:1/secret@h",
            "x://u:1?secret@h",
            "x://h?pw=secret",
        ] {
            let url = Url::new(url, &SYNTAX);
            let shown = format!(
                "{url:?} {:?}",
                url.parse().map(|address| address.unreachable("no"))
            );
            assert!(!shown.contains("secret"), "{shown}");
        }
    }
}
