//! The stages to a group: an interface, the join, traffic, and packets that fit.

use std::time::{Duration, Instant};

use verbus::{Context, Error, ErrorKind, Event, Node, Subscriber, Waitable};

use super::fabrics::NAME;
use super::host::Host;
use super::report::{Finding, Report};
use crate::address::{self, with_option};

/// How long to go on after the first publisher, for the others. Each sends ten heartbeats a second.
const AFTER_FIRST: Duration = Duration::from_millis(300);

/// What one membership has met with.
struct Listener {
    node: Node,
    subscriber: Subscriber,
    interface: Option<String>,
    publishers: Vec<String>,
    warnings: Vec<Error>,
}

impl Listener {
    fn join(context: &Context, address: &str) -> verbus::Result<Self> {
        let node = context.node(&with_option(address, "counted", "off"))?;
        let subscriber = node.subscriber(NAME)?;
        Ok(Self {
            node,
            subscriber,
            interface: None,
            publishers: Vec::new(),
            warnings: Vec::new(),
        })
    }

    fn poll(&mut self) {
        self.subscriber.poll(64, |_| {});
        self.node.poll_events(|event| match event {
            Event::Joined { interface, .. } => {
                self.interface = Some(interface);
                self.warnings
                    .retain(|warning| warning.kind() == ErrorKind::Exhausted);
            }
            Event::PeerUp(peer) if !self.publishers.contains(&peer.remote) => {
                self.publishers.push(peer.remote)
            }
            Event::Warning(warning) => self.warnings.push(warning),
            _ => {}
        });
    }

    fn mtu_mismatch(&self) -> Option<&Error> {
        self.warnings
            .iter()
            .find(|it| it.to_string().contains("MTU mismatch"))
    }

    fn has_heard_verbus(&self) -> bool {
        !self.publishers.is_empty() || self.mtu_mismatch().is_some()
    }
}

fn listen(listeners: &mut [Listener], timeout: Duration) {
    let (started, mut limit) = (Instant::now(), timeout);
    loop {
        listeners.iter_mut().for_each(Listener::poll);
        if listeners.iter().any(Listener::has_heard_verbus) {
            limit = limit.min(started.elapsed() + AFTER_FIRST);
        }
        let nodes: Vec<_> = listeners
            .iter()
            .map(|it| &it.node as &dyn Waitable)
            .collect();
        match limit.checked_sub(started.elapsed()) {
            Some(left) if !nodes.is_empty() => verbus::wait_any(&nodes, left),
            _ => return,
        };
    }
}

pub fn examine(
    context: &Context,
    host: &Host,
    address: &str,
    timeout: Duration,
    report: &mut Report,
) {
    // One at a time, since a path that works would hide one that does not.
    for path in paths(address) {
        report
            .findings
            .extend(examine_path(context, host, &path, timeout));
    }
}

/// An address for each of the A and B paths.
fn paths(address: &str) -> Vec<String> {
    let (group, interface) = (
        address::option(address, "b"),
        address::option(address, "b_iface"),
    );
    let query = address
        .split_once('?')
        .map_or("", |(_, query)| query)
        .split('&');
    let is_about_b = |pair: &&str| {
        let name = pair.split('=').next().unwrap_or_default().trim();
        matches!(&*name.to_ascii_lowercase(), "b" | "b_iface" | "b-iface")
    };
    let rest = query
        .filter(|pair| !is_about_b(pair))
        .collect::<Vec<_>>()
        .join("&");
    let at = |place: &str| format!("{}://{place}?{rest}", address::scheme(address));
    let mut paths = vec![at(address::endpoint(address))];
    if group.or(interface).is_some() {
        let b = at(group.unwrap_or(address::endpoint(address)));
        paths.push(interface.map_or(b.clone(), |name| with_option(&b, "iface", name)));
    }
    paths
}

fn examine_path(context: &Context, host: &Host, address: &str, timeout: Duration) -> Vec<Finding> {
    let mut listener = match Listener::join(context, address) {
        Ok(listener) => [listener],
        Err(error) => return vec![not_joined(&error)],
    };
    listen(&mut listener, timeout);
    let ([listener], group) = (listener, address::endpoint(address));
    let Some(interface) = &listener.interface else {
        let no_answer = || Finding::problem("join", "the join got no answer", SUBNET_MANAGER);
        return vec![listener.warnings.last().map_or_else(no_answer, not_joined)];
    };
    let chooser = match address::option(address, "iface") {
        Some(_) => "as `iface` says",
        None => "chosen by the routing table",
    };
    let mut findings = vec![
        Finding::ok("route", format!("{interface}, {chooser}")),
        Finding::ok("join", format!("joined {group}")),
    ];
    let mismatch = listener.mtu_mismatch();
    for warning in listener.warnings.iter().filter(|&it| Some(it) != mismatch) {
        findings.push(
            Finding::from_error("group", warning, "see docs/troubleshooting.md").into_warning(),
        );
    }
    findings.extend(mismatch.map(|it| Finding::from_error("mtu", it, "use one MTU everywhere")));

    let foreign: u64 = listener
        .node
        .stats()
        .iter()
        .map(|stats| stats.foreign)
        .sum();
    if !listener.publishers.is_empty() {
        let heard = listener.publishers.join(", ");
        findings.push(Finding::ok("traffic", format!("heard publishers: {heard}")));
        let ignored = format!("{foreign} datagrams of others were ignored");
        findings.extend((foreign > 0).then(|| Finding::note("foreign", ignored)));
    } else if mismatch.is_none() {
        let elsewhere = heard_elsewhere(context, host, address, interface, timeout);
        findings.push(no_publisher(
            address, interface, elsewhere, foreign, timeout,
        ));
    }
    findings
}

const SUBNET_MANAGER: &str = "on InfiniBand, check that the subnet manager runs (`sminfo`)";

fn not_joined(error: &Error) -> Finding {
    match error.kind() {
        ErrorKind::Invalid | ErrorKind::Unreachable => Finding::from_error(
            "route",
            error,
            "check the cable, or name another interface with `?iface=`",
        ),
        _ => Finding::from_error("join", error, SUBNET_MANAGER),
    }
}

/// The name of another interface on which the group has a publisher.
fn heard_elsewhere(
    context: &Context,
    host: &Host,
    address: &str,
    tried: &str,
    timeout: Duration,
) -> Option<String> {
    let others = host
        .interfaces()
        .into_iter()
        .filter(|name| name != interface_name(tried));
    let join = |name| Listener::join(context, &with_option(address, "iface", name)).ok();
    let mut listeners: Vec<_> = others.filter_map(join).collect();
    listen(&mut listeners, timeout);
    listeners
        .into_iter()
        .find(Listener::has_heard_verbus)?
        .interface
}

/// An interface is shown as `eth0 (192.0.2.1)`.
fn interface_name(shown: &str) -> &str {
    shown.split(' ').next().unwrap_or(shown)
}

fn no_publisher(
    address: &str,
    interface: &str,
    elsewhere: Option<String>,
    foreign: u64,
    timeout: Duration,
) -> Finding {
    if let Some(other) = elsewhere {
        return Finding::problem(
            "interface",
            format!("the group's publisher is on {other}, and not on {interface}"),
            format!("add `?iface={}`", interface_name(&other)),
        );
    }
    if foreign > 0 {
        return Finding::problem(
            "foreign",
            format!("{foreign} datagrams arrived, and none from a verbus publisher on this port"),
            "check the port number and verbus's version at the publisher, or pick a group that nothing else uses",
        );
    }
    let by_fabric = match &*address::scheme(address) {
        "udp" => {
            "across a router, give the publisher `?ttl=`; let the port through both firewalls\n\
             if the publisher is in another subnet, set net.ipv4.conf.all.rp_filter to 2"
        }
        _ => {
            "on RoCE, let UDP port 4791 through both firewalls; on InfiniBand, use one partition and one `ipoib=`"
        }
    };
    Finding::problem(
        "silent",
        format!("joined on {interface}, and heard nothing in {timeout:?}"),
        format!(
            "run this on the publisher's host, to see that it runs and which interface it uses\n\
             an Ethernet switch that snoops IGMP needs a querier\n{by_fabric}"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_two_paths_gets_an_address() {
        assert_eq!(paths("UDP://239.1.1.1:1"), ["udp://239.1.1.1:1?"]);
        assert_eq!(
            paths("udp://239.1.1.1:1?iface=a&b=239.2.2.2:2&b_iface=b"),
            [
                "udp://239.1.1.1:1?iface=a",
                "udp://239.2.2.2:2?iface=a&iface=b"
            ]
        );
    }
}
