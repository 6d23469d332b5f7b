//! Parsing an address, and looking up its host.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;

use super::options::{self, Options, Slow};

use crate::error::{Error, ErrorKind, Result};

/// The longest `shm://` name. With its suffix it must fit a Unix socket's path.
const NAME_LEN_MAX: usize = 48;

/// The most places that an address may list.
const MEMBERS_MAX: usize = 64;

/// The fabric that an address names.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scheme {
    /// Shared memory on this host.
    Shm,
    /// RDMA reliable connections.
    Rdma,
    /// RDMA extended reliable connections.
    Xrc,
    /// RDMA unicast datagrams, with retransmission.
    Ud,
    /// RDMA multicast, with retransmission.
    Multicast,
    /// Kernel TCP.
    Tcp,
    /// Kernel UDP to a host, with retransmission.
    Udp,
    /// Kernel UDP multicast, with retransmission. It is written `udp` too, with a group for its host.
    UdpMulticast,
}

impl Scheme {
    const ALL: [Self; 7] = [
        Self::Shm,
        Self::Rdma,
        Self::Xrc,
        Self::Ud,
        Self::Multicast,
        Self::Tcp,
        Self::Udp,
    ];

    /// The text before `://`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Rdma => "rdma",
            Self::Xrc => "rdma+xrc",
            Self::Ud => "rdma+ud",
            Self::Multicast => "rdma+mc",
            Self::Tcp => "tcp",
            Self::Udp | Self::UdpMulticast => "udp",
        }
    }

    /// Whether one send reaches every member.
    pub fn is_group(self) -> bool {
        matches!(self, Self::Multicast | Self::UdpMulticast)
    }

    /// Whether it needs an RDMA device.
    pub fn is_rdma(self) -> bool {
        matches!(self, Self::Rdma | Self::Xrc | Self::Ud | Self::Multicast)
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        Self::ALL
            .into_iter()
            .find(|scheme| scheme.name() == text)
            .ok_or_else(|| {
                let names = Self::ALL.map(Self::name);
                let (nearest, all) = (nearest(&text, names), names.join(", "));
                invalid(format!(
                    "unknown scheme `{text}`; did you mean `{nearest}`? There are: {all}"
                ))
            })
    }
}

/// Finds the addresses of a host, with a port.
pub type LookUp = fn(&str, u16) -> io::Result<Vec<SocketAddr>>;

fn system_look_up(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    Ok((host, port).to_socket_addrs()?.collect())
}

/// A host's addresses, at least one, with port 0. They are sorted, IPv4 first, so that both ends
/// and all of a client's lanes prefer the same one.
pub(crate) fn look_up_host(host: &str) -> Result<Vec<SocketAddr>> {
    let unresolved = |cause: &dyn std::fmt::Display| {
        let message = format!("cannot resolve host `{host}`: {cause}");
        Error::new(ErrorKind::Unreachable, message)
    };
    let mut found = system_look_up(host, 0).map_err(|cause| unresolved(&cause))?;
    found.retain(|socket| !socket.ip().is_multicast());
    found.sort_unstable();
    found.dedup();
    if found.is_empty() {
        return Err(unresolved(&"it has no unicast address"));
    }
    Ok(found)
}

/// A parsed address. It displays without its options. The fields of a list are its first member's.
#[derive(Debug, Clone)]
pub struct Address {
    /// The fabric.
    pub scheme: Scheme,
    /// The name of an `shm://` address; otherwise the host as it was written.
    pub name: String,
    /// The host and port. The host is unspecified for `shm://`, and until a name is looked up.
    pub socket: SocketAddr,
    /// The query, with defaults filled in. Shared, since each peer holds several copies of an address.
    pub options: Arc<Options>,
    pub(super) query: String,
    /// Whether `name` has yet to be looked up.
    pub(crate) is_unresolved: bool,
    /// The rest of a list.
    others: Vec<Address>,
}

impl Address {
    /// Parses `text` and looks its host name up, which may block.
    pub fn parse(text: &str) -> Result<Self> {
        Self::parse_with(text, system_look_up)
    }

    /// Parses `text`, but leaves the name of a single host to be looked up by each listen and dial.
    pub(crate) fn parse_unresolved(text: &str) -> Result<Self> {
        Self::parse_text(text, system_look_up, true)
    }

    /// The same, with `look_up` for the host. Nothing else outside the text is consulted.
    pub fn parse_with(text: &str, look_up: LookUp) -> Result<Self> {
        Self::parse_text(text, look_up, false)
    }

    fn parse_text(text: &str, look_up: LookUp, may_defer: bool) -> Result<Self> {
        Self::parse_parts(text.trim(), look_up, may_defer)
            .map_err(|error| error.at(format_args!("address `{}`", without_secrets(text))))
    }

    fn parse_parts(text: &str, look_up: LookUp, may_defer: bool) -> Result<Self> {
        let (scheme, rest) = text.split_once("://").ok_or_else(|| {
            invalid("no scheme; write it like shm://NAME, rdma://HOST:PORT or tcp://HOST:PORT")
        })?;
        let scheme = Scheme::parse(scheme)?;
        if secret_start(rest).is_some_and(|(name, _)| name != "key_env") {
            return Err(invalid(
                "a secret does not belong in an address, which others can see; \
                 write key_file=PATH or key_env=VARIABLE",
            ));
        }
        let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
        let place = place.strip_suffix('/').unwrap_or(place);
        if place.contains(['&', '=']) {
            return Err(invalid(
                "options start with `?`, as in shm://prices?slow=drop",
            ));
        }
        if place.contains("://") {
            return Err(invalid(
                "a list has one scheme, written once, as in tcp://a:7000,b:7000",
            ));
        }
        if place.split(',').count() > MEMBERS_MAX {
            return Err(invalid(format!("a list has at most {MEMBERS_MAX} places")));
        }
        let parse =
            |place: &str| Self::parse_member(scheme, place.trim(), query, look_up, may_defer);
        let mut others = place.split(',').map(parse).collect::<Result<Vec<_>>>()?;
        let mut first = others.remove(0);
        for other in others {
            if other.scheme != first.scheme {
                return Err(invalid("a list has either groups or hosts, not both"));
            } else if first
                .members()
                .any(|it| it.to_string() == other.to_string())
            {
                return Err(invalid(format!("{other} is listed twice")));
            }
            first.others.push(other);
        }
        Ok(first)
    }

    fn parse_member(
        scheme: Scheme,
        place: &str,
        query: &str,
        look_up: LookUp,
        may_defer: bool,
    ) -> Result<Self> {
        let (name, port) = match scheme {
            Scheme::Shm => (check_name(place)?, 0),
            _ => split_port(scheme, place)?,
        };
        // The host decides which options apply, so a name for a group is looked up here.
        let is_group = || resolve(Scheme::UdpMulticast, name, port, look_up).is_ok();
        let scheme = match scheme {
            Scheme::Udp if is_group() => Scheme::UdpMulticast,
            other => other,
        };
        let options = Arc::new(Options::parse(scheme, query)?);
        let is_unicast = scheme != Scheme::Shm && !scheme.is_group();
        let is_unresolved = may_defer && is_unicast && is_host_name(name);
        let socket = match is_unresolved || scheme == Scheme::Shm {
            true => (Ipv4Addr::UNSPECIFIED, port).into(),
            false => resolve(scheme, name, port, look_up)?,
        };
        if options.family && !name.starts_with('[') {
            return Err(invalid(
                "with family=ib the host is a GID, written like [fe80::2:c903:0:1], or [::] for every port",
            ));
        }
        Ok(Self {
            scheme,
            name: name.to_owned(),
            socket,
            options,
            query: query.to_owned(),
            is_unresolved,
            others: Vec::new(),
        })
    }

    /// Each place of a list in its order, with the list's options, or else this address alone.
    pub fn members(&self) -> impl Iterator<Item = Self> {
        let others = Vec::new();
        std::iter::once(Self {
            others,
            ..self.clone()
        })
        .chain(self.others.iter().cloned())
    }

    /// Whether it has several places.
    pub fn is_list(&self) -> bool {
        !self.others.is_empty()
    }

    /// Whether a subscriber has asked never to hold a publisher back. A default does not ask.
    pub(crate) fn asks_to_drop(&self) -> bool {
        let names = self
            .query
            .split('&')
            .filter_map(|pair| pair.split('=').next());
        self.options.slow == Slow::Drop
            && names.map(options::normal_name).any(|name| name == "slow")
    }

    /// The address to listen on. A host name is looked up now, which may block, and stands for the
    /// first of its addresses that this host has.
    pub(crate) fn for_listening(mut self) -> Result<Self> {
        if self.is_list() {
            return Err(
                invalid("a list is for the end that dials; listen on one of its places").at(&self),
            );
        }
        if self.is_unresolved {
            let found = look_up_host(&self.name).map_err(|cause| cause.at(&self))?;
            let is_ours = |socket: &&SocketAddr| {
                !(self.scheme.is_rdma() && socket.ip().is_loopback())
                    && UdpSocket::bind(socket).is_ok()
            };
            let socket = *found.iter().find(is_ours).unwrap_or(&found[0]);
            self = self.resolved_to(socket);
        }
        Ok(self)
    }

    /// The same address, with `socket` for its host.
    pub(crate) fn resolved_to(&self, mut socket: SocketAddr) -> Self {
        socket.set_port(self.socket.port());
        Self {
            socket,
            is_unresolved: false,
            ..self.clone()
        }
    }

    /// The same address on another port: the one that a listener was given for port 0.
    pub fn with_port(&self, port: u16) -> Self {
        let mut address = self.clone();
        address.socket.set_port(port);
        address
    }

    /// About how many RC or XRC connections a thread has the means for.
    pub(crate) fn rdma_connections_max(&self) -> usize {
        /// A generous figure for what one locks, with its send queue.
        const LOCKED: u64 = 64 << 10;
        let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
        let by_memory = limit.map_or(u64::MAX, |limit| limit / LOCKED);
        let by_receives = (self.options.receives).map(|receives| receives as usize / 4);
        by_receives.unwrap_or(by_memory.clamp(128, 1 << 16) as usize)
    }

    /// Its options, as the RDMA connection manager takes them.
    #[cfg(feature = "rdma")]
    pub fn cm_config(&self) -> verbus_cm::Config {
        use verbus_cm::XrcUse;
        use verbus_cm::raw::Retransmission;

        /// Enough for every send that is not a frame.
        const INLINE_MIN: usize = 32;
        let options = &self.options;
        // Unless told otherwise, the adapter gives up within half of `liveness`.
        let fitting = options.liveness / 2 / (u32::from(options.retries) + 1);
        let timeout = Retransmission::default().timeout().min(fitting);
        verbus_cm::Config {
            is_native: options.family,
            source: options.source.clone(),
            type_of_service: options.tos,
            timeout: options.liveness,
            backlog: options.backlog,
            connections_expected: match options.receives {
                Some(_) => 0,
                None => self.rdma_connections_max() as u32,
            },
            xrc: match self.scheme {
                Scheme::Xrc if options.fallback => XrcUse::Preferred,
                Scheme::Xrc => XrcUse::Required,
                _ => XrcUse::Never,
            },
            retransmission: Retransmission::new(
                options.ack_timeout.unwrap_or(timeout),
                options.retries,
            ),
            reads: match options.bulk {
                Some(usize::MAX) => 0,
                _ => options.reads,
            },
            inline: options.inline.max(INLINE_MIN) as u32,
        }
    }

    /// The text for those who dial it: with the options that both ends must share, and no others.
    pub(crate) fn for_diallers(&self) -> String {
        const SHARED: [&str; 6] = [
            "listen",
            "local",
            "group",
            "family",
            "fallback",
            "max_message",
        ];
        let last = |name: &str| {
            let mut pairs = self
                .query
                .rsplit('&')
                .filter_map(|pair| pair.split_once('='));
            let (_, value) = pairs.find(|(typed, _)| options::normal_name(typed) == name)?;
            Some(format!("{name}={}", value.trim()))
        };
        let query = Vec::from_iter(SHARED.into_iter().filter_map(last)).join("&");
        Self {
            query,
            ..self.clone()
        }
        .with_query()
    }

    /// The text that parses to this address, options included.
    pub fn with_query(&self) -> String {
        if self.query.is_empty() {
            self.to_string()
        } else {
            format!("{self}?{}", self.query)
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://", self.scheme.name())?;
        for (index, member) in std::iter::once(self).chain(&self.others).enumerate() {
            write!(f, "{}{}", if index == 0 { "" } else { "," }, member.name)?;
            if self.scheme != Scheme::Shm {
                write!(f, ":{}", member.socket.port())?;
            }
        }
        Ok(())
    }
}

/// The first option whose value may be a key typed by mistake, and where that value starts.
fn secret_start(text: &str) -> Option<(String, usize)> {
    const SUSPECT: [&str; 6] = ["key", "key_env", "psk", "secret", "password", "token"];
    text.match_indices('=').find_map(|(at, _)| {
        let name = options::normal_name(text[..at].rsplit(['?', '&']).next()?);
        SUSPECT.contains(&&*name).then_some((name, at + 1))
    })
}

/// `text` for an error. All that follows such an option goes, since a key may have `&` in it.
fn without_secrets(text: &str) -> String {
    secret_start(text).map_or_else(|| text.into(), |(_, at)| format!("{}...", &text[..at]))
}

pub(super) fn check_name(name: &str) -> Result<&str> {
    if (1..=NAME_LEN_MAX).contains(&name.len()) && name.chars().all(is_name_character) {
        return Ok(name);
    }
    Err(invalid(format!(
        "a name is 1 to {NAME_LEN_MAX} letters, digits, dots, dashes or underscores, \
         as in shm://prices"
    )))
}

/// Whether `host` could come to resolve. A mistyped IP address never will.
fn is_host_name(host: &str) -> bool {
    let last_label = host.trim_end_matches('.').rsplit('.').next();
    host.chars().all(is_name_character)
        && last_label.is_some_and(|label| !label.chars().all(|c| c.is_ascii_digit()))
}

pub(super) fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "._-".contains(c)
}

fn split_port(scheme: Scheme, place: &str) -> Result<(&str, u16)> {
    let shape = format!(
        "write it like {0}://HOST:PORT or {0}://[IPv6]:PORT",
        scheme.name()
    );
    let split = place.rsplit_once(':').filter(|_| !place.ends_with(']'));
    let (host, port) = split.ok_or_else(|| invalid(format!("no port; {shape}")))?;
    if host.is_empty() {
        return Err(invalid(format!(
            "no host; {shape}, with 0.0.0.0 for every interface"
        )));
    }
    let port: u16 = port
        .parse()
        .map_err(|_| invalid(format!("port `{port}` is not from 0 to 65535")))?;
    if host.contains(':') && in_brackets(host).is_none() {
        return Err(invalid(format!("no brackets; {shape}")));
    }
    Ok((host, port))
}

fn in_brackets(host: &str) -> Option<&str> {
    host.strip_prefix('[')?.strip_suffix(']')
}

fn resolve(scheme: Scheme, host: &str, port: u16, look_up: LookUp) -> Result<SocketAddr> {
    let bare = in_brackets(host).unwrap_or(host);
    let found = look_up(bare, port);
    let found = found.map_err(|cause| invalid(format!("cannot resolve host `{bare}`: {cause}")))?;
    // Both ends must make the same choice for a name that has addresses of both families.
    let socket = found.into_iter().min_by_key(SocketAddr::is_ipv6);
    let socket = socket.ok_or_else(|| invalid(format!("host `{bare}` has no address")))?;
    match (scheme.is_group(), socket.ip().is_multicast()) {
        (true, false) => Err(invalid(format!(
            "{host} is not a multicast group, as 239.1.1.1 is"
        ))),
        (false, true) => Err(invalid(format!(
            "{host} is a group; use rdma+mc:// or udp://"
        ))),
        _ => Ok(socket),
    }
}

pub(super) fn nearest<'a>(typed: &str, valid: impl IntoIterator<Item = &'a str>) -> &'a str {
    valid
        .into_iter()
        .min_by_key(|name| strsim::damerau_levenshtein(typed, name))
        .unwrap_or("")
}

pub(super) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Invalid, message)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_list_gives_each_place_the_options() {
        let list = Address::parse("tcp://10.0.0.1:1, [::1]:2?ring=4MiB").unwrap();
        assert_eq!(list.with_query(), "tcp://10.0.0.1:1,[::1]:2?ring=4MiB");
        let members = Vec::from_iter(list.members().map(|it| it.with_query()));
        assert_eq!(
            members,
            ["tcp://10.0.0.1:1?ring=4MiB", "tcp://[::1]:2?ring=4MiB"]
        );
        assert!(list.for_listening().is_err());
        for (text, cause) in [
            ("shm://a,b,a", "shm://a is listed twice"),
            ("shm://a,shm://b", "one scheme"),
            ("shm://a,", "a name is"),
            ("tcp://10.0.0.1,10.0.0.2:1", "no port"),
            ("udp://10.0.0.1:1,239.1.1.1:1", "groups or hosts"),
        ] {
            let error = Address::parse(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn reads_schemes_in_any_case_and_both_families() {
        let address = Address::parse("RDMA+xrc://[::1]:7000?linger=1.5s&Ring=4MiB").unwrap();
        assert_eq!(address.to_string(), "rdma+xrc://[::1]:7000");
        assert_eq!(address.socket, "[::1]:7000".parse().unwrap());
        assert_eq!(address.options.linger, Duration::from_millis(1500));
        assert_eq!(address.options.ring, 4 << 20);
        assert!(
            Address::parse("tcp://localhost:1")
                .unwrap()
                .socket
                .is_ipv4()
        );
    }

    #[test]
    fn only_what_could_be_a_host_name_is_waited_for() {
        for name in ["feed", "feed-1.test", "feed.test.", "10.feed"] {
            assert!(is_host_name(name), "{name}");
        }
        for other in ["10.0.0.1", "10.0.0.256", "[::1]", "feed test", "*", "."] {
            assert!(!is_host_name(other), "{other}");
        }
    }

    #[test]
    fn groups_drop_by_default_and_the_rest_block() {
        let slow = |text| Address::parse(text).unwrap().options.slow;
        assert_eq!(slow("udp://239.1.1.1:1"), Slow::Drop);
        assert_eq!(slow("udp://[ff02::1]:1"), Slow::Drop);
        assert_eq!(slow("udp://localhost:1"), Slow::Block);
        assert_eq!(slow("shm://a"), Slow::Block);
        assert_eq!(slow("shm://a?slow=block&slow=drop"), Slow::Drop);
    }

    #[test]
    fn a_key_typed_into_an_address_is_not_repeated() {
        for text in [
            "tcp://127.0.0.1:1?key=hunter2&hunter2",
            "tcp://127.0.0.1:1?slow=drop&Password =hunter2",
            "tcp://127.0.0.1:1&key_env=hunter2",
            "tcp://127.0.0.1:1?key_env=hunter2=",
            "tcp://127.0.0.1:1?key_file=k&key-env=hunter2",
            "udp://239.1.1.1:1?key_env=hunter2",
            "tpc://127.0.0.1:1?key=hunter2",
        ] {
            let error = Address::parse(text).unwrap_err().to_string();
            assert!(
                error.contains("=...`") && !error.contains("hunter2"),
                "{error}"
            );
        }
    }

    #[test]
    fn refusals_name_the_fix() {
        for (text, fix) in [
            ("prices", "shm://NAME"),
            ("rmda://h:1", "did you mean `rdma`"),
            ("shm://a?rnig=1MiB", "did you mean `ring`"),
            ("shm://a?ring", "ring=VALUE"),
            ("shm://a?ring=100000", "power of two"),
            ("shm://a?max_message=2GiB", "1GiB"),
            ("shm://a?linger=5", "unit"),
            ("shm://a?slow=wait", "block or drop"),
            ("shm://a?lanes=2&lane=2", "from 0 to 1"),
            ("shm://a?backlog=1", "does not apply to shm://"),
            ("shm://a/b", "letters"),
            ("shm://a&slow=drop", "start with `?`"),
            ("shm://a?allow=10.0.0.0/8", "credentials"),
            ("shm://a?key_file=k", "credentials"),
            ("udp://239.1.1.1:1?key_file=k", "cannot prove a key"),
            ("tcp://127.0.0.1:1?allow=10.0.0.1/8", "10.0.0.0/8"),
            ("rdma://127.0.0.1:1?family=ib", "is a GID"),
            ("tcp://127.0.0.1", "no port"),
            ("tcp://[::1]", "no port"),
            ("tcp://::1:80", "[IPv6]"),
            ("tcp://127.0.0.1:65536", "65535"),
            ("tcp://239.1.1.1:1", "udp://"),
            ("rdma+mc://127.0.0.1:1", "not a multicast group"),
            (
                "udp://127.0.0.1:1?ttl=2",
                "does not apply to udp:// with a host",
            ),
            (
                "udp://239.1.1.1:1?lanes=2",
                "does not apply to udp:// with a group",
            ),
        ] {
            let error = Address::parse(text).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(
                error.to_string().contains(text) && error.to_string().contains(fix),
                "{error}"
            );
        }
    }
}
