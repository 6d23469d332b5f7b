//! Opening a live feed's sockets.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};

use super::address::LineAddress;
use crate::Error;

/// The receive buffer to ask for, which is what rides out a burst or a slow subscriber.
pub(super) const BUFFER: usize = 16 << 20;

fn open(like: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(like), Type::DGRAM.nonblocking(), None)?;
    socket.set_recv_buffer_size(BUFFER)?;
    Ok(socket)
}

/// Joins a line's group. Also returns the receive buffer that the kernel granted.
pub(super) fn join(line: &LineAddress) -> Result<(UdpSocket, usize), Error> {
    let on = line
        .interface
        .as_ref()
        .map_or(String::new(), |name| format!(" on `{name}`"));
    let failed = |cause: io::Error| {
        let message = format!("cannot join {}{on}: {cause}", line.group);
        match rustix::io::Errno::from_io_error(&cause) {
            Some(rustix::io::Errno::NODEV | rustix::io::Errno::ADDRNOTAVAIL) => Error::Invalid(
                format!("{message}; set `iface` to an interface that `ip -br address` lists"),
            ),
            _ => Error::Io(message),
        }
    };
    try_join(line).map_err(failed)
}

fn try_join(line: &LineAddress) -> io::Result<(UdpSocket, usize)> {
    let (socket, mut group) = (open(line.group)?, line.group);
    let name = line.interface.as_deref();
    let index = || {
        name.map_or(Ok(0), |name| {
            rustix::net::netdevice::name_to_index(&socket, name)
        })
    };
    socket.set_reuse_address(true)?;
    // Without "multicast all" the socket gets only its own interface's copy of the group.
    match &mut group {
        SocketAddr::V4(group) => {
            let interface = match name.and_then(|name| name.parse().ok()) {
                Some(ip) => InterfaceIndexOrAddress::Address(ip),
                None => InterfaceIndexOrAddress::Index(index()?),
            };
            socket.set_multicast_all_v4(false)?;
            socket.join_multicast_v4_n(group.ip(), &interface)?;
        }
        SocketAddr::V6(group) => {
            group.set_scope_id(index()?);
            socket.set_multicast_all_v6(false)?;
            socket.join_multicast_v6(group.ip(), group.scope_id())?;
        }
    }
    socket.bind(&group.into())?;
    // The kernel reports double, to cover its own overhead.
    let granted = socket.recv_buffer_size()? / 2;
    Ok((socket.into(), granted))
}

/// A socket for asking `server` and its like, and for their answers.
pub(super) fn for_requests(server: SocketAddr) -> Result<UdpSocket, Error> {
    let any: IpAddr = if server.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let bound = open(server).and_then(|socket| {
        socket
            .bind(&SocketAddr::new(any, 0).into())
            .map(|()| socket.into())
    });
    bound.map_err(|cause| Error::Io(format!("cannot open a socket for re-requests: {cause}")))
}
