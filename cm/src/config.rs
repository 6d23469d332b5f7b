//! The settings that connection management needs.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockAddr;

use crate::raw::{NativeAddress, PortSpace, Retransmission};

/// Whether connections use XRC.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum XrcUse {
    /// They use RC.
    #[default]
    Never,
    /// They fall back to RC where either end lacks XRC.
    Preferred,
    /// They fail where either end lacks XRC.
    Required,
}

/// How to listen, dial or join.
#[derive(Debug, Clone)]
pub struct Config {
    /// Whether IPv6 addresses are InfiniBand GIDs (`AF_IB`).
    pub is_native: bool,
    /// The IP address or device to dial from, in place of the routing table's choice.
    pub source: Option<String>,
    /// The type of service, which picks the traffic class or the service level.
    pub type_of_service: Option<u8>,
    /// How long a connection attempt or a join may take.
    pub timeout: Duration,
    /// Connection requests that may wait at a listener.
    pub backlog: u32,
    /// About how many connections the caller would add queues for. 0 if it adds none.
    pub connections_expected: u32,
    /// Whether connections use XRC.
    pub xrc: XrcUse,
    /// How a connection resends what is not acknowledged.
    pub retransmission: Retransmission,
    /// RDMA READs that an RC connection may have outstanding, if both devices allow as many.
    pub reads: u8,
    /// The inline size to ask for. The device may grant less.
    pub inline: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            is_native: false,
            source: None,
            type_of_service: None,
            timeout: Duration::from_secs(10),
            backlog: 1024,
            connections_expected: 0,
            xrc: XrcUse::Never,
            retransmission: Retransmission::default(),
            reads: 0,
            inline: 0,
        }
    }
}

impl Config {
    /// `socket` in the form that an id of the port space `ports` takes.
    pub(crate) fn sockaddr(&self, socket: SocketAddr, ports: PortSpace) -> SockAddr {
        match socket {
            SocketAddr::V6(socket) if self.is_native => {
                let (gid, port) = (*socket.ip(), socket.port());
                NativeAddress { gid, port }.to_sockaddr(ports)
            }
            _ => socket.into(),
        }
    }
}
