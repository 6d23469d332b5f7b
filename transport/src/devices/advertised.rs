//! The address by which other hosts reach a listener.

use std::net::{IpAddr, SocketAddr};

use super::{PortState, list};
use crate::config::{Address, Scheme};
use crate::error::{Error, ErrorKind, Result};

/// The text that a peer dials to reach a listener on `address`, with the options that it needs.
pub(crate) fn advertised(address: &Address) -> Result<String> {
    let is_listener = address.scheme != Scheme::Shm && !address.scheme.is_group();
    let mut address = address.clone();
    if is_listener && address.socket.port() == 0 {
        let message =
            "it has no port yet; first make its publisher or server, or listening subscriber";
        return Err(Error::new(ErrorKind::Invalid, message));
    } else if is_listener && !address.is_unresolved && address.socket.ip().is_unspecified() {
        address.name = match choose(&address)? {
            IpAddr::V4(host) => host.to_string(),
            IpAddr::V6(host) => format!("[{host}]"),
        };
    }
    Ok(address.for_diallers())
}

/// One of this host's addresses.
struct Candidate {
    host: IpAddr,
    interface: String,
}

fn choose(address: &Address) -> Result<IpAddr> {
    let candidates = match address.options.family {
        true => gids()?,
        false => interface_addresses(address)?,
    };
    let routes = std::fs::read_to_string("/proc/thread-self/net/route").unwrap_or_default();
    best(candidates, address, &routes).ok_or_else(|| {
        let which = match address.scheme.is_rdma() {
            true => "no active RDMA device has an address that it listens on; run `verbus doctor`",
            false => "no interface that is up has an address that it listens on",
        };
        Error::new(ErrorKind::Unreachable, which)
    })
}

/// The likeliest to be reached: on a network that is allowed in, and else on the default route.
/// `routes` is the kernel's table.
fn best(candidates: Vec<Candidate>, address: &Address, routes: &str) -> Option<IpAddr> {
    let is_default = |interface: &str| {
        let mut routes = routes.lines().map(|line| line.split_whitespace().take(2));
        routes.any(|route| route.eq([interface, "00000000"]))
    };
    let rank = |Candidate { host, interface }: &Candidate| {
        (
            host.is_loopback(),
            matches!(host, IpAddr::V4(host) if host.is_link_local()),
            !address.options.allow.admits(*host),
            host.is_ipv4() != address.socket.is_ipv4(),
            !is_default(interface),
        )
    };
    Some(candidates.into_iter().min_by_key(rank)?.host)
}

fn interface_addresses(address: &Address) -> Result<Vec<Candidate>> {
    let all = if_addrs::get_if_addrs().map_err(|cause| Error::io("list the interfaces", cause))?;
    let takes_ipv4 = address.socket.is_ipv4()
        || std::fs::read_to_string("/proc/sys/net/ipv6/bindv6only")
            .is_ok_and(|it| it.trim() == "0");
    let is_usable = |it: &if_addrs::Interface| {
        let is_heard = match it.ip() {
            IpAddr::V4(_) => takes_ipv4,
            // A link-local one would need the dialler's own name for the link.
            IpAddr::V6(host) => address.socket.is_ipv6() && !host.is_unicast_link_local(),
        };
        is_heard
            && it.is_oper_up()
            && (!address.scheme.is_rdma()
                || !it.is_loopback() && is_on_active_device(address, SocketAddr::new(it.ip(), 0)))
    };
    let candidate = |it: if_addrs::Interface| Candidate {
        host: it.ip(),
        interface: it.name,
    };
    Ok(all.into_iter().filter(is_usable).map(candidate).collect())
}

#[cfg(feature = "rdma")]
fn is_on_active_device(address: &Address, local: SocketAddr) -> bool {
    let device = verbus_cm::device::device_of(local, &address.cm_config());
    device.is_ok_and(|device| super::query::has_active_port(&device))
}

#[cfg(not(feature = "rdma"))]
fn is_on_active_device(_: &Address, _: SocketAddr) -> bool {
    false
}

fn gids() -> Result<Vec<Candidate>> {
    let ports = list()?.into_iter().flat_map(|device| device.ports);
    let gids = (ports.filter(|port| port.state == PortState::Active)).flat_map(|port| port.gids);
    let candidate = |gid: super::Gid| Candidate {
        host: gid.address.into(),
        interface: gid.interface.unwrap_or_default(),
    };
    Ok(gids
        .filter(|gid| !gid.address.is_unspecified())
        .map(candidate)
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_allowed_network_comes_first_then_the_default_route_and_loopback_last() {
        let routes = "Iface\tDestination\ndocker0\t000011AC\neth0\t00000000\n";
        let all = [
            ("lo", "127.0.0.1"),
            ("usb0", "169.254.0.2"),
            ("docker0", "172.17.0.1"),
            ("eth0", "192.0.2.7"),
            ("ib0", "10.1.0.7"),
        ];
        for (count, query, expected) in [
            (1, "", "127.0.0.1"),
            (2, "?allow=127.0.0.1", "169.254.0.2"),
            (3, "", "172.17.0.1"),
            (5, "", "192.0.2.7"),
            (5, "?allow=10.0.0.0/8", "10.1.0.7"),
        ] {
            let candidates = all[..count].iter().map(|(interface, host)| Candidate {
                host: host.parse().unwrap(),
                interface: interface.to_string(),
            });
            let address = Address::parse(&format!("tcp://0.0.0.0:1{query}")).unwrap();
            assert_eq!(
                best(candidates.collect(), &address, routes),
                expected.parse().ok()
            );
        }
    }
}
