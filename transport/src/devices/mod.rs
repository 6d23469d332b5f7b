//! This host's RDMA devices, and which of them reach an address, as users see them.

mod advertised;
#[cfg(feature = "rdma")]
mod query;
mod rate;

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

pub(crate) use advertised::advertised;
#[cfg(feature = "rdma")]
pub(crate) use query::link_rate;
pub use rate::{Rate, Speed};

use crate::config::Address;
use crate::error::Result;

/// An adapter, or a software device such as Soft-RoCE.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Device {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// Its firmware's version.
    pub firmware: String,
    /// The NUMA node that it is plugged into, if the kernel knows.
    pub numa_node: Option<u32>,
    /// The largest send that it takes inline, in bytes. `None` if it would not make a queue pair.
    pub inline_max: Option<u32>,
    /// The most requests in one queue of a queue pair.
    pub requests_max: u32,
    /// The most entries in a completion queue.
    pub completions_max: u32,
    /// The most receives in a shared receive queue; 0 if it has no such queues.
    pub shared_receives_max: u32,
    /// The most RDMA READs that a connection may have outstanding.
    pub reads_max: u32,
    /// Whether it allocates type 2 memory windows, without which large messages are copied.
    pub windows: bool,
    /// Whether it has XRC, which `rdma+xrc://` needs.
    pub xrc: bool,
    /// Whether it has unreliable datagrams, which `rdma+ud://` needs. iWARP has none.
    pub datagrams: bool,
    /// How many multicast groups it can be in. `rdma+mc://` needs at least one.
    pub groups_max: u32,
    /// How many subscribers on this host can be in one group through it.
    pub group_members_max: u32,
    /// Its ports.
    pub ports: Vec<Port>,
}

/// One port of a [`Device`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// What it speaks.
    pub link: Link,
    /// Whether it carries traffic.
    pub state: PortState,
    /// Its speed and width, while it has a link.
    pub rate: Option<Rate>,
    /// The payload bytes in one packet.
    pub mtu: u32,
    /// The most that the device could do.
    pub mtu_max: u32,
    /// Its addresses.
    pub gids: Vec<Gid>,
}

/// What a [`Port`] speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Link {
    /// InfiniBand.
    InfiniBand,
    /// RDMA over Converged Ethernet.
    Roce,
    /// RDMA over TCP.
    Iwarp,
}

/// How far a [`Port`] has come up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, and waits for a subnet manager to configure it.
    Initializing,
    /// It carries traffic.
    Active,
}

/// One address of a [`Port`].
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gid {
    /// Its place in the port's table, which changes as addresses come and go.
    pub index: u32,
    /// The GID. On RoCE it is an IP address, mapped if that is IPv4.
    pub address: Ipv6Addr,
    /// On RoCE, the version: 1, which no router forwards, or 2.
    pub roce_version: Option<u8>,
    /// The network interface that it belongs to, if any.
    pub interface: Option<String>,
}

/// A way from this host to an address.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Path {
    /// The [`Device`]'s name.
    pub device: String,
    /// The [`Port`]'s number.
    pub port: u8,
    /// The local address to use.
    pub source: IpAddr,
    /// The GID that belongs to that address.
    pub gid: Option<Gid>,
    /// The payload bytes in one packet. On RoCE this knows only our end of the path.
    pub mtu: u32,
    /// Whether it is the one taken when the address names no source.
    pub is_default: bool,
}

/// Lists this host's RDMA devices. The list is empty if there are none, or if the crate was built
/// without the feature `rdma`.
///
/// # Errors
/// If the kernel has devices that this process cannot open. The error says what to install or allow.
pub fn list() -> Result<Vec<Device>> {
    #[cfg(feature = "rdma")]
    return query::list();
    #[cfg(not(feature = "rdma"))]
    Ok(Vec::new())
}

/// Finds every path by which a device reaches the host or group in `address`, the default first.
///
/// This asks the network for the host, as a connection would, and waits `timeout` at most. It does
/// not connect, so nothing need listen on the port. The list is empty if no device reaches it.
///
/// # Errors
/// If the address is not valid, or the devices cannot be opened.
pub fn reaching(address: &str, timeout: Duration) -> Result<Vec<Path>> {
    let address = Address::parse(address)?;
    #[cfg(feature = "rdma")]
    return query::paths(&address, timeout).map_err(|error| error.at(&address));
    #[cfg(not(feature = "rdma"))]
    {
        let _ = (address, timeout);
        Ok(Vec::new())
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::Roce => "RoCE",
            Self::Iwarp => "iWARP",
        })
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

/// As in `GID 3 (10.0.0.1, RoCE v2, eth0)`.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GID {} ({}", self.index, self.address.to_canonical())?;
        if let Some(version) = self.roce_version {
            write!(f, ", RoCE v{version}")?;
        }
        if let Some(interface) = &self.interface {
            write!(f, ", {interface}")?;
        }
        f.write_str(")")
    }
}
