//! A service's URL, which is never shown with its user, password or options.

use std::collections::BTreeMap;
use std::fmt;

use panewise_sdk::{Error, Result};
use percent_encoding::percent_decode_str;

/// What one service's URLs look like.
#[allow(unreachable_pub)]
pub struct Dialect {
    pub(crate) schemes: &'static [&'static str],
    pub(crate) port: u16,
    /// Any will do if there is no list.
    pub(crate) options: Option<&'static [&'static str]>,
}

#[derive(Clone)]
pub(crate) struct Url(String, &'static Dialect);

/// `scheme://user:password@hosts/path?options`, where several hosts may be joined by commas.
#[derive(Clone)]
#[allow(unreachable_pub)]
pub struct Address {
    pub(crate) scheme: String,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) hosts: String,
    pub(crate) path: String,
    pub(crate) options: BTreeMap<String, String>,
    default_port: u16,
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::refused("invalid_url", format_args!("its URL {cause}"))
}

fn decode(text: &str) -> Result<String> {
    percent_decode_str(text)
        .decode_utf8()
        .map(String::from)
        .map_err(|_| invalid("is not UTF-8"))
}

/// A host and its port, if that is given.
fn split_port(host: &str) -> (&str, Option<&str>) {
    let parts = host.rsplit_once(':').filter(|_| !host.ends_with(']'));
    parts.map_or((host, None), |(name, port)| (name, Some(port)))
}

impl Url {
    pub(crate) fn new(url: impl Into<String>, dialect: &'static Dialect) -> Self {
        Self(url.into(), dialect)
    }

    pub(crate) fn parse(&self) -> Result<Address> {
        let (
            url,
            Dialect {
                schemes,
                port,
                options: known,
            },
        ) = (self.0.trim(), self.1);
        let parts = url
            .split_once("://")
            .map(|(scheme, rest)| (scheme.to_ascii_lowercase(), rest));
        let Some((scheme, rest)) = parts.filter(|(scheme, _)| schemes.contains(&&**scheme)) else {
            return Err(invalid("does not start as it should")
                .help(format_args!("start it with {}://", schemes.join(":// or "))));
        };
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let has_bad_port = |host| {
            split_port(host)
                .1
                .is_some_and(|port| port.parse::<u16>().is_err())
        };
        // Either may be part of a password, which must not be taken for the host and shown.
        if rest.contains('@') || hosts.split(',').any(has_bad_port) {
            return Err(invalid("has a port that is no number, or an `@` after its host").help(
                "within a password or an option, write `@` as %40, `/` as %2F, `?` as %3F and `&` as %26",
            ));
        }
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let mut options = BTreeMap::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            if let Some(known) = known.filter(|known| !known.contains(&name)) {
                return Err(invalid(format_args!("has the unknown option `{name}`"))
                    .help(format_args!("the options are: {}", known.join(", "))));
            }
            options.insert(name.into(), decode(value)?);
        }
        let (user, password) = login
            .split_once(':')
            .map_or((login, None), |(user, password)| (user, Some(password)));
        Ok(Address {
            scheme,
            user: Some(decode(user)?).filter(|user| !user.is_empty()),
            password: password.map(decode).transpose()?,
            hosts: hosts.into(),
            path: decode(path.strip_prefix('/').unwrap_or(path))?,
            options,
            default_port: *port,
        })
    }

    /// Its path and the options that name an input or output, which stay the same when the server moves.
    pub(crate) fn names(&self) -> String {
        let Ok(address) = self.parse() else {
            return String::new();
        };
        let options = ["queue", "exchange", "routing_key"]
            .map(|name| address.option(name).map(|value| format!("{name}={value}")));
        let parts = std::iter::once(address.path.clone()).chain(options.into_iter().flatten());
        Vec::from_iter(parts).join(" ")
    }

    /// Its path, which names the input or output and stays the same when the server moves.
    pub(crate) fn path(&self) -> String {
        self.parse().map(|address| address.path).unwrap_or_default()
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parse()
            .map_or("an invalid URL".into(), |address| address.to_string())
            .fmt(f)
    }
}

impl Address {
    /// Its one host, which is loopback if none is named, and the port.
    pub(crate) fn endpoint(&self) -> (&str, u16) {
        let (name, port) = split_port(&self.hosts);
        let name = if name.is_empty() {
            "127.0.0.1"
        } else {
            name.trim_matches(['[', ']'])
        };
        (
            name,
            port.and_then(|port| port.parse().ok())
                .unwrap_or(self.default_port),
        )
    }

    /// The same, with another default for the port.
    pub(crate) fn endpoint_or(&self, port: u16) -> (&str, u16) {
        (
            self.endpoint().0,
            split_port(&self.hosts)
                .1
                .map_or(port, |_| self.endpoint().1),
        )
    }

    pub(crate) fn option(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    /// The content of the file that an option names.
    pub(crate) fn file(&self, option: &str) -> Result<Option<Vec<u8>>> {
        let read = |path| {
            std::fs::read(path).map_err(|error| {
                invalid(format_args!("names {path}, which cannot be read: {error}"))
            })
        };
        self.option(option).map(read).transpose()
    }

    pub(crate) fn unreachable(&self, cause: impl fmt::Display) -> Error {
        Error::failed(format_args!("cannot reach {self}: {cause}"))
            .help("check the host, the port and the TLS settings, and that the server is running")
    }

    /// A step of connecting, which must not take long.
    pub(crate) async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = tokio::time::timeout(super::TIMEOUT, step).await;
        answer
            .map_err(|_| self.unreachable(format_args!("no answer within {:?}", super::TIMEOUT)))?
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}://{}{}{}",
            self.scheme,
            self.hosts,
            if self.path.is_empty() { "" } else { "/" },
            self.path
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static ANY: Dialect = Dialect {
        schemes: &["x"],
        port: 7,
        options: Some(&["ca"]),
    };

    #[test]
    fn its_parts_are_decoded() {
        let address = Url::new(" X://a%2Fb:p@s:s@[::1]:9/sensors/+/#?ca=%2Fa+b", &ANY)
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
            Url::new("x://[::1]", &ANY).parse().unwrap().endpoint(),
            ("::1", 7)
        );
        assert_eq!(
            Url::new("x://:9", &ANY).parse().unwrap().endpoint(),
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
            let url = Url::new(url, &ANY);
            let shown = format!(
                "{url:?} {:?}",
                url.parse().map(|address| address.unreachable("no"))
            );
            assert!(!shown.contains("secret"), "{shown}");
        }
    }
}
