//! The fabrics, their addresses, and the table that runs a test on each.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicU16, Ordering};

use serde::{Deserialize, Serialize};
use verbus::{Context, NodeOptions};
use verbus_lab::namespaces;

use super::WatchedNode;

/// Declares tests: `SET: first, second;` for each set of fabrics.
///
/// | Set | Fabrics |
/// |---|---|
/// | `every` | `unicast` and the groups. For pub/sub only |
/// | `unicast` | `shm` and `network` |
/// | `network` | TCP, UDP to a host with and without loss, RC, XRC, and UD with loss, which shows all that UD without it would |
/// | `with_fallback` | `unicast`, and `rdma+xrc://?fallback=rc` on a device without XRC |
/// | `host` | shared memory and TCP |
/// | `[Shm Rc]` | those named |
macro_rules! conformance {
    ($($set:tt: $($test:ident),+;)+) => {$($(
        mod $test {
            conformance!(@set $set $test);
        }
    )+)+};

    (@set every $test:ident) => { conformance!(@set [Shm Tcp UdpHost LossyUdpHost Rc Xrc LossyUd Udp Group] $test); };
    (@set unicast $test:ident) => { conformance!(@set [Shm Tcp UdpHost LossyUdpHost Rc Xrc LossyUd] $test); };
    (@set network $test:ident) => { conformance!(@set [Tcp UdpHost LossyUdpHost Rc Xrc LossyUd] $test); };
    (@set with_fallback $test:ident) => { conformance!(@set [Shm Tcp UdpHost LossyUdpHost Rc Xrc Fallback LossyUd] $test); };
    (@set host $test:ident) => { conformance!(@set [Shm Tcp] $test); };
    (@set [$($fabric:ident)+] $test:ident) => { $(conformance!(@on $fabric $test);)+ };

    // The lab picks its tests, and those to run under the XRC mock provider, by these names.
    (@on Shm $test:ident) => { conformance!(@test shm Shm $test); };
    (@on Tcp $test:ident) => { conformance!(@test tcp Tcp $test); };
    (@on Udp $test:ident) => { conformance!(@test udp Udp $test); };
    (@on UdpHost $test:ident) => { conformance!(@test udp_host UdpHost $test); };
    (@on LossyUdpHost $test:ident) => { conformance!(@test udp_host_lossy LossyUdpHost $test); };
    (@on Group $test:ident) => { conformance!(@lab lab_mc Group $test); };
    (@on Rc $test:ident) => { conformance!(@lab lab_rc Rc $test); };
    (@on Xrc $test:ident) => { conformance!(@lab lab_xrc Xrc $test); };
    (@on Fallback $test:ident) => { conformance!(@lab lab_without_xrc Fallback $test); };
    (@on Ud $test:ident) => { conformance!(@lab lab_ud Ud $test); };
    (@on LossyUd $test:ident) => { conformance!(@lab lab_ud_lossy LossyUd $test); };

    (@lab $($rest:tt)+) => {
        #[cfg(feature = "rdma")]
        conformance!(@test #[ignore = "needs the lab"] $($rest)+);
    };
    (@test $(#[$attribute:meta])? $name:ident $fabric:ident $test:ident) => {
        #[test]
        $(#[$attribute])?
        fn $name() {
            let path = concat!(module_path!(), "::", stringify!($name));
            crate::harness::run(crate::harness::Fabric::$fabric, path, super::$test);
        }
    };
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fabric {
    Shm,
    Tcp,
    /// `udp://` with a host's address.
    UdpHost,
    /// The same, in a private network that drops 5 % of the packets each way.
    LossyUdpHost,
    Rc,
    /// Under the lab's mock provider.
    Xrc,
    /// `rdma+xrc://` where the device has no XRC.
    Fallback,
    Ud,
    /// Across a wire that drops 5 % of the packets each way.
    LossyUd,
    /// A group, in a private network that drops 2 % of the packets.
    Udp,
    /// RDMA multicast.
    Group,
}

impl Fabric {
    /// The scheme, and the options that every node of a test has.
    fn scheme_and_options(self) -> (&'static str, &'static str) {
        match self {
            Self::Shm => ("shm", ""),
            Self::Tcp => ("tcp", ""),
            Self::UdpHost | Self::LossyUdpHost => ("udp", ""),
            Self::Rc => ("rdma", ""),
            Self::Xrc => ("rdma+xrc", ""),
            Self::Fallback => ("rdma+xrc", "fallback=rc"),
            Self::Ud | Self::LossyUd => ("rdma+ud", ""),
            // The policy that the other fabrics have by default.
            Self::Udp => ("udp", "slow=block"),
            Self::Group => ("rdma+mc", "slow=block"),
        }
    }

    fn host(self) -> IpAddr {
        match self {
            // A loopback address of this process's own, so that its ports are its own too.
            Self::Shm | Self::Tcp | Self::UdpHost | Self::LossyUdpHost => {
                Ipv4Addr::from(0x7f40_0000 + std::process::id()).into()
            }
            Self::LossyUd => verbus_lab::FAR,
            Self::Udp | Self::Group => Ipv4Addr::new(239, 1, 1, 1).into(),
            _ => verbus_lab::IP,
        }
    }

    pub fn is_emulated(self) -> bool {
        !matches!(
            self,
            Self::Shm | Self::Tcp | Self::UdpHost | Self::LossyUdpHost | Self::Udp
        )
    }

    pub fn is_group(self) -> bool {
        matches!(self, Self::Udp | Self::Group)
    }
}

/// Runs a test, whose full name is `path`, in its fabric's environment.
pub fn run(fabric: Fabric, path: &str, test: fn(&Fixture)) {
    super::child::play_part_if_child();
    let (_crate, name) = path.split_once("::").expect("a module path");
    let _loss = (fabric == Fabric::LossyUd).then(|| verbus_lab::Change::wire_loss(5.0));
    let fixture = Fixture::new(fabric, fabric.host(), name);
    let percent = match fabric {
        Fabric::Udp => 2,
        Fabric::LossyUdpHost => 5,
        _ => return test(&fixture),
    };
    namespaces::in_private_network(|| {
        namespaces::lose(percent, "lo");
        test(&fixture);
    });
}

/// An address that only one test uses.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fixture {
    pub fabric: Fabric,
    /// The address without options, as errors name it.
    pub address: String,
    pub socket: SocketAddr,
    pub(super) test: String,
}

impl Fixture {
    fn new(fabric: Fabric, host: IpAddr, test: &str) -> Self {
        static MADE: AtomicU16 = AtomicU16::new(0);
        let (process, made) = (std::process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        // Below the ephemeral range, so that the port stays free while its listener restarts.
        let port = 10_000 + (process % 200) as u16 * 100 + made;
        let fixture = Self {
            fabric,
            address: format!("shm://conformance-{process}-{made}"),
            socket: SocketAddr::new(host, port),
            test: test.into(),
        };
        match fabric {
            Fabric::Shm => fixture,
            _ => fixture.at(host, port),
        }
    }

    /// A new address on `fabric`.
    pub fn another_on(&self, fabric: Fabric) -> Self {
        Self::new(fabric, fabric.host(), &self.test)
    }

    /// A new address on the same fabric.
    pub fn another(&self) -> Self {
        self.another_on(self.fabric)
    }

    /// Lets a stream outlive the default `grace`, so that the next subscriber counts as late. One that
    /// takes about as long to connect as the stream is old is taken for the older of the two.
    pub fn let_stream_age(&self) {
        std::thread::sleep(std::time::Duration::from_millis(500));
    }

    /// The same network, at another host and port.
    pub fn at(&self, host: IpAddr, port: u16) -> Self {
        let (socket, (scheme, _)) = (
            SocketAddr::new(host, port),
            self.fabric.scheme_and_options(),
        );
        Self {
            address: format!("{scheme}://{socket}"),
            socket,
            ..self.clone()
        }
    }

    /// The address with `options`, such as `slow=drop&ring=64KiB`.
    pub fn with(&self, options: &str) -> String {
        let (_, shared) = self.fabric.scheme_and_options();
        // On a group it is not the ring that bounds how far a subscriber can fall behind.
        let is_small = self.fabric.is_group() && options.contains("ring=64KiB");
        let small = if is_small {
            "history=64KiB&window=32&"
        } else {
            ""
        };
        // With `VERBUS_LOCAL_SHM` set, the whole suite runs on links in shared memory.
        let has_links = self.fabric != Fabric::Shm && !self.fabric.is_group();
        let local = match has_links && std::env::var_os("VERBUS_LOCAL_SHM").is_some() {
            true => "local=shm&",
            false => "",
        };
        format!("{}?{shared}&{small}{local}{options}", self.address)
    }

    #[track_caller]
    pub fn node(&self, options: &str) -> WatchedNode {
        self.node_with(options, NodeOptions::new())
    }

    #[track_caller]
    pub fn node_with(&self, options: &str, hooks: NodeOptions) -> WatchedNode {
        let node = Context::new()
            .unwrap()
            .node_with(&self.with(options), hooks);
        WatchedNode::new(node.unwrap())
    }

    /// The option with which a dead peer is soon detected, where that takes a time-out.
    pub fn short_liveness(&self) -> &'static str {
        match self.fabric {
            Fabric::Shm => "",
            _ => "liveness=3s",
        }
    }

    /// Picks a count: the lab carries about 10,000 packets and 40 MB a second. UDP to a host gets
    /// the lab's too, to keep the suite short. With `VERBUS_FULL_COUNTS` set, all get the host's.
    pub fn scale<T>(&self, on_the_host: T, in_the_lab: T) -> T {
        let is_udp_host = matches!(self.fabric, Fabric::UdpHost | Fabric::LossyUdpHost);
        if (self.fabric.is_emulated() || is_udp_host)
            && std::env::var_os("VERBUS_FULL_COUNTS").is_none()
        {
            in_the_lab
        } else {
            on_the_host
        }
    }
}
