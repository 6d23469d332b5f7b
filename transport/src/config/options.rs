//! Every tunable, with its default, its fabrics and its reason.

use std::net::SocketAddr;
use std::time::Duration;

use verbus_proto::retransmit::packet::{MTU_MAX, MTU_MIN};

use super::address::{invalid, nearest};
use super::values::{
    choice, duration, duration_from, label, multicast_group, number, power_of_two, size, switch,
    text,
};
use super::{Allowed, Scheme};
use crate::error::Result;

/// The most peers that an endpoint can be allowed.
pub const PEERS_MAX: usize = 16_384;

/// What a publisher does about a subscriber that does not keep up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Slow {
    /// Holds the publisher back.
    Block,
    /// Goes on, and tells the subscriber how many messages it missed.
    Drop,
}

/// How a thread passes the time until something happens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    /// Keeps the core.
    Spin,
    /// Offers the core to other threads between polls.
    Yield,
    /// Sleeps in the kernel.
    Block,
}

/// Which end of a stream listens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Listen {
    /// Any number of subscribers dial one publisher.
    Publisher,
    /// Any number of publishers dial one subscriber.
    Subscriber,
}

/// Which of a list's servers a client sends a request to.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pick {
    /// The first that is alive.
    First,
    /// The least busy.
    Spread,
}

/// Declares each option as `name: type = default, on fabrics, by parser;`.
macro_rules! options {
    ($scheme:ident; $($(#[$doc:meta])+ $name:ident: $type:ty = $default:expr,
        on $fabrics:expr, by $parse:expr;)+) => {
        /// The options of an address. Each field is named as it is written in the query.
        #[derive(Debug, Clone)]
        pub struct Options {
            $($(#[$doc])+ pub $name: $type,)+
        }

        impl Options {
            fn defaults($scheme: Scheme) -> Self {
                Self { $($name: $default,)+ }
            }

            /// Every option's name, and whether it applies to the scheme.
            pub fn names(scheme: Scheme) -> Vec<(&'static str, bool)> {
                vec![$((stringify!($name), $fabrics(scheme)),)+]
            }

            fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
                $(if name == stringify!($name) {
                    self.$name = $parse(value)?;
                })+
                Ok(())
            }
        }
    };
}

fn all(_: Scheme) -> bool {
    true
}

fn shm(scheme: Scheme) -> bool {
    scheme == Scheme::Shm
}

fn network(scheme: Scheme) -> bool {
    scheme != Scheme::Shm
}

fn unicast(scheme: Scheme) -> bool {
    !scheme.is_group()
}

fn listening(scheme: Scheme) -> bool {
    network(scheme) && unicast(scheme)
}

fn connected(scheme: Scheme) -> bool {
    matches!(scheme, Scheme::Rdma | Scheme::Xrc)
}

fn group(scheme: Scheme) -> bool {
    scheme.is_group()
}

fn udp(scheme: Scheme) -> bool {
    matches!(scheme, Scheme::Udp | Scheme::UdpMulticast)
}

fn rdma_unicast(scheme: Scheme) -> bool {
    scheme.is_rdma() && unicast(scheme)
}

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

options! { scheme;
    /// What events, statistics and peers call this node.
    name: Option<String> = None,
        on all, by label;
    /// Which end of a stream listens. Both ends say the same.
    listen: Listen = Listen::Publisher,
        on unicast,
        by |v| choice(v, &[("publisher", Listen::Publisher), ("subscriber", Listen::Subscriber)]);
    /// The session whose publishers all send the same messages under the same numbers.
    mirror: Option<String> = None,
        on all, by text;
    /// The number of a mirror's first message.
    first: u64 = 0,
        on all, by |v| number(v, 0..=u64::MAX >> 1);
    /// Whether messages carry the time at which they were sent.
    stamp: bool = false,
        on all, by switch;
    /// Which of a list's servers a client sends a request to.
    pick: Pick = Pick::First,
        on unicast, by |v| choice(v, &[("first", Pick::First), ("spread", Pick::Spread)]);
    /// With `lazy`, a client connects at its first request, and not when it is made.
    connect: bool = false,
        on unicast, by |v| choice(v, &[("lazy", true), ("eager", false)]);
    /// How long a server may be silent before its client counts it as lost.
    answer: Option<Duration> = None,
        on unicast, by |v| duration_from(v, Duration::from_micros(100)).map(Some);
    /// A publisher's policy for slow subscribers, or a subscriber's for itself.
    slow: Slow = if scheme.is_group() { Slow::Drop } else { Slow::Block },
        on all, by |v| choice(v, &[("block", Slow::Block), ("drop", Slow::Drop)]);
    /// How the node's waiting calls wait.
    wait: Wait = Wait::Block,
        on all,
        by |v| choice(v, &[("spin", Wait::Spin), ("yield", Wait::Yield), ("block", Wait::Block)]);
    /// Bytes that a sender may be ahead of its slowest receiver. The default stays in cache.
    ring: usize = 1 << 20,
        on all, by |v| power_of_two(v, 64 << 10..=1 << 30);
    /// The largest message that this node sends or accepts.
    max_message: usize = 16 << 20,
        on all, by |v| size(v, 0..=1 << 30);
    /// How long closing waits for a peer that takes nothing.
    linger: Duration = millis(5000),
        on all, by duration;
    /// How long a new stream keeps its start for subscribers that are still redialling.
    grace: Duration = millis(if shm(scheme) { 200 } else { 500 }),
        on all, by duration;
    /// Requests that a client may have in flight, and a server unanswered for one client.
    in_flight: usize = 1024,
        on unicast, by |v| number(v, 1..=1 << 20);
    /// How many lanes the server has.
    lanes: u16 = 1,
        on unicast, by |v| number(v, 1..=256);
    /// Which of them this node serves.
    lane: u16 = 0,
        on unicast, by |v| number(v, 0..=255);
    /// The most subscribers of a stream, and clients of a service on one lane.
    peers: usize = PEERS_MAX,
        on unicast, by |v| number(v, 1..=PEERS_MAX);
    /// The networks that peers may come from: those who dial a listener, or send to a group.
    allow: Allowed = Allowed::default(),
        on network, by Allowed::parse;
    /// With `shm`, peers on this host that say so too use shared memory in place of the network.
    local: bool = false,
        on listening, by |v| choice(v, &[("shm", true), ("network", false)]);
    /// The file with a key that both ends must prove.
    key_file: Option<String> = None,
        on listening, by text;
    /// The environment variable with that key, in place of a file.
    key_env: Option<String> = None,
        on listening, by text;
    /// The Unix group, by name or number, whose members may be peers besides this user.
    group: Option<String> = None,
        on shm, by text;
    /// Bytes that a server holds of requests that come in parts. See [`Options::reassembly_len`].
    reassembly: Option<usize> = None,
        on listening, by |v| size(v, 0..=1 << 40).map(Some);
    /// Bytes of buffers for large messages that a thread keeps. See [`Options::pool_len`].
    pool: Option<usize> = None,
        on all, by |v| size(v, 0..=1 << 40).map(Some);
    /// Copies messages out of shared memory, so that a faulty writer cannot change them in use.
    copy: bool = false,
        on shm, by switch;
    /// Whether a background thread keeps the network going while the application is away.
    driver: bool = true,
        on network, by switch;
    /// How long a silent peer has before it counts as lost. Also bounds a connection attempt.
    liveness: Duration = millis(10_000),
        on network, by |v| duration_from(v, millis(100));
    /// The longest pause between connection attempts. Keep it under the publisher's `grace`.
    redial: Duration = millis(200),
        on listening, by |v| duration_from(v, millis(1));
    /// Connection requests that may wait to be accepted.
    backlog: u32 = 1024,
        on listening, by |v| number(v, 1..=65_535);
    /// The longest datagram, where the path carries less than the interface does.
    mtu: usize = MTU_MAX,
        on |scheme| group(scheme) || udp(scheme) || scheme == Scheme::Ud, by |v| size(v, MTU_MIN..=MTU_MAX);
    /// The interface for the group, by name or address, in place of the routing table's choice.
    iface: Option<String> = None,
        on group, by text;
    /// A second group, as `GROUP:PORT`, that carries a copy of every packet.
    b: Option<SocketAddr> = None,
        on group, by |v| multicast_group(v).map(Some);
    /// The interface for the second path. Alone, it means the same group there.
    b_iface: Option<String> = None,
        on group, by text;
    /// Bytes of sent packets that a publisher keeps for retransmission: its rate times the longest
    /// stall.
    history: usize = 64 << 20,
        on group, by |v| power_of_two(v, 64 << 10..=1 << 32);
    /// Bytes a second that a publisher sends at most, or 0 for no limit. Retransmissions may add
    /// half.
    pace: usize = 1 << 30,
        on group, by |v| size(v, 0..=1 << 40);
    /// Packets of one publisher that a subscriber holds, unread or waiting for a retransmission.
    window: u64 = 4096,
        on group, by |v| number(v, 16..=1 << 20).map(u64::next_power_of_two);
    /// Whether a late subscriber starts from the oldest message kept, or else live.
    join: bool = false,
        on all, by |v| choice(v, &[("oldest", true), ("live", false)]);
    /// How long a missing packet may be merely late. By default 0, or 1 ms with two paths.
    reorder: Option<Duration> = None,
        on group, by |v| duration(v).map(Some);
    /// Whether publishers know of this subscriber. If not, they neither count it nor wait for it.
    counted: bool = true,
        on group, by switch;
    /// How many routers a packet may cross, plus one.
    ttl: u8 = 1,
        on |scheme| scheme == Scheme::UdpMulticast, by |v| number(v, 0..=255);
    /// The receive buffer to ask the kernel for.
    buffer: usize = 4 << 20,
        on udp, by |v| size(v, 64 << 10..=512 << 20);
    /// The largest send to place inside its work request. The device may grant less.
    inline: usize = 256,
        on Scheme::is_rdma, by |v| size(v, 0..=1024);
    /// The size of a receive buffer. By default it depends on the locked-memory limit.
    frame: Option<usize> = None,
        on connected, by |v| power_of_two(v, 1 << 10..=64 << 10).map(Some);
    /// Receive buffers for all of a thread's peers, which need three each. The default is as for `frame`.
    receives: Option<u32> = None,
        on Scheme::is_rdma, by |v| number(v, 64..=65_536).map(Some);
    /// The most frames that one peer may have on their way here or unread. This default and the
    /// next two follow the link's rate.
    credits: Option<u32> = None,
        on connected, by |v| number(v, 1..=4096).map(Some);
    /// Unfinished sends at which a link counts as backed up, so that messages are packed.
    sends: Option<u32> = None,
        on connected, by |v| number(v, 2..=1024).map(Some);
    /// Waiting bytes from which the receiver fetches them by RDMA READ; `off` for never.
    bulk: Option<usize> = None,
        on connected,
        by |v| match switch(v) {
            Ok(false) => Ok(Some(usize::MAX)),
            _ => size(v, 1 << 10..=1 << 30).map(Some),
        };
    /// RDMA READs that a connection may have outstanding, if the devices allow as many.
    reads: u8 = 4,
        on connected, by |v| number(v, 1..=16);
    /// The wait before a packet is sent again. By default 268 ms, or less to fit in `liveness`.
    ack_timeout: Option<Duration> = None,
        on connected, by |v| duration_from(v, Duration::from_micros(9)).map(Some);
    /// How often it is sent again before the link counts as lost.
    retries: u8 = 6,
        on connected, by |v| number(v, 0..=6);
    /// Lets the adapter reorder its PCIe writes. Only measuring tells whether a host gains.
    relaxed: bool = false,
        on Scheme::is_rdma, by switch;
    /// The interrupt vector that wakes a sleeping thread. By default queues take them in turn.
    vector: Option<u32> = None,
        on Scheme::is_rdma, by |v| number(v, 0..=4095).map(Some);
    /// The type of service, which picks the traffic class or the service level.
    tos: Option<u8> = None,
        on Scheme::is_rdma, by |v| number(v, 0..=255).map(Some);
    /// With `ib`, the host is a port's GID and not an IP address, so InfiniBand needs no IPoIB.
    family: bool = false,
        on rdma_unicast, by |v| choice(v, &[("ib", true), ("ip", false)]);
    /// Joins the very groups that IP over InfiniBand uses, in place of RDMA's own.
    ipoib: bool = false,
        on |scheme| scheme == Scheme::Multicast, by switch;
    /// The IP address or RDMA device to dial from, in place of the routing table's choice.
    source: Option<String> = None,
        on rdma_unicast, by text;
    /// With `rc`, uses one RC connection for each lane where either end lacks XRC.
    fallback: bool = false,
        on |scheme| scheme == Scheme::Xrc, by |v| choice(v, &[("rc", true), ("none", false)]);
}

impl Options {
    /// `reassembly`, which by default is 1 GiB, or four of the largest requests if that is more.
    pub fn reassembly_len(&self) -> usize {
        self.reassembly
            .unwrap_or((4 * self.max_message).max(1 << 30))
    }

    /// `pool`, which by default is 256 MiB, or eight of the largest messages if that is more.
    pub fn pool_len(&self) -> usize {
        self.pool.unwrap_or((8 * self.max_message).max(256 << 20))
    }

    /// Reads a query. Of two values for one option the last holds, so callers can append.
    pub(super) fn parse(scheme: Scheme, query: &str) -> Result<Self> {
        let mut options = Self::defaults(scheme);
        let mut for_shm = None;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = normal_name(name);
            match check_name(scheme, &name) {
                Err(cause) if listening(scheme) && check_name(Scheme::Shm, &name).is_ok() => {
                    for_shm.get_or_insert(cause);
                }
                checked => checked?,
            }
            if value.is_empty() {
                return Err(invalid(format!(
                    "option `{name}` has no value; write {name}=VALUE"
                )));
            }
            options.set(&name, value.trim()).map_err(|expected| {
                invalid(format!(
                    "`{name}={value}` is not valid; it takes {expected}"
                ))
            })?;
        }
        if let Some(cause) = for_shm.filter(|_| !options.local) {
            return Err(cause);
        }
        if options.lane >= options.lanes {
            let (lane, lanes, last) = (options.lane, options.lanes, options.lanes - 1);
            return Err(invalid(format!(
                "there is no lane {lane}; with lanes={lanes} they run from 0 to {last}"
            )));
        }
        if options.reassembly_len() < 2 * options.max_message {
            return Err(invalid("`reassembly` must be at least twice `max_message`"));
        }
        match (&options.key_file, &options.key_env) {
            (Some(_), Some(_)) => Err(invalid("give `key_file` or `key_env`, not both")),
            (_, Some(name)) if !name.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'_') => {
                Err(invalid("`key_env` takes a variable's name, without $"))
            }
            _ => Ok(options),
        }
    }
}

pub(super) fn normal_name(typed: &str) -> String {
    typed.trim().to_ascii_lowercase().replace('-', "_")
}

/// What to do instead of an option that would keep peers out, on a fabric where it cannot.
fn other_protection(scheme: Scheme, name: &str) -> Option<&'static str> {
    match name {
        "allow" | "key_file" | "key_env" if shm(scheme) => {
            Some("shared memory checks its peers' credentials instead, and takes `group`")
        }
        "key_file" | "key_env" => {
            Some("a group cannot prove a key, so use `allow`, or an address that is not a group")
        }
        _ => None,
    }
}

fn check_name(scheme: Scheme, typed: &str) -> Result<()> {
    let names = Options::names(scheme);
    let known = names.iter().find(|(name, _)| *name == typed);
    let fault = match known {
        Some((_, true)) => return Ok(()),
        Some((_, false)) => {
            let host = match scheme {
                Scheme::Udp => " with a host that is not a group",
                Scheme::UdpMulticast => " with a group",
                _ => "",
            };
            format!(
                "option `{typed}` does not apply to {}://{host}",
                scheme.name()
            )
        }
        None => format!("unknown option `{typed}`"),
    };
    if let Some(advice) = other_protection(scheme, typed) {
        return Err(invalid(format!("{fault}; {advice}")));
    }
    let valid: Vec<_> = names
        .iter()
        .filter(|(_, on)| *on)
        .map(|(name, _)| *name)
        .collect();
    let nearest = nearest(typed, valid.iter().copied());
    Err(invalid(format!(
        "{fault}; did you mean `{nearest}`? There are: {}",
        valid.join(", ")
    )))
}
