//! The stages to a single peer: a route, then someone who listens.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use verbus::{Client, Context, ErrorKind, Event};

use super::devices::{describe_path, path_json};
use super::fabrics::NAME;
use super::report::{Finding, Report};
use crate::address;

pub fn examine(context: &Context, address: &str, timeout: Duration, report: &mut Report) {
    let (scheme, place) = (address::scheme(address), address::endpoint(address));
    let socket = place.parse::<SocketAddr>().ok();
    let host = socket.map(|socket| socket.ip());
    if scheme == "shm" || host.is_some_and(|ip| ip.is_unspecified()) {
        let summary = "this address has no route or remote peer to examine";
        return report.findings.push(Finding::note("route", summary));
    }
    if scheme.starts_with("rdma") && !find_paths(address, host, timeout, report) {
        return;
    }
    if !place.ends_with(":0") {
        report.findings.extend(dial(context, address, timeout));
    }
}

fn find_paths(address: &str, host: Option<IpAddr>, timeout: Duration, report: &mut Report) -> bool {
    let paths = match verbus::devices::reaching(address, timeout) {
        // The address itself has been checked, so this is a host name that does not resolve.
        Err(error) if error.kind() == ErrorKind::Invalid => {
            let fix = "check the name with `getent hosts`";
            (report.findings).push(Finding::problem("route", error.to_string(), fix));
            return false;
        }
        paths => paths.unwrap_or_default(),
    };
    report.paths = paths.iter().map(path_json).collect();
    report.findings.extend(paths.iter().map(describe_path));
    let is_routed =
        paths.iter().any(|path| path.is_default) || address::option(address, "source").is_some();
    let (summary, fix) = match paths.first() {
        Some(_) if is_routed => return true,
        Some(path) => (
            "the routing table sends that host through an interface with no RDMA device",
            format!("add `?source={}`", path.source),
        ),
        None if report.devices.is_empty() => (
            "there is no RDMA device to use",
            "use tcp://, udp:// or shm://".into(),
        ),
        None if host.is_some_and(|ip| ip.is_loopback()) => (
            "a loopback address belongs to no RDMA device",
            "use the address of an RDMA interface, even on one host".into(),
        ),
        None => (
            "no RDMA device reaches that host",
            "use the address of the host's RDMA interface, and check that it answers `ping`".into(),
        ),
    };
    report
        .findings
        .push(Finding::problem("route", summary, fix));
    false
}

/// Dials as the client of a service that nobody has. A subscriber would count for `--wait-for`.
fn dial(context: &Context, address: &str, timeout: Duration) -> Vec<Finding> {
    let mut findings = Vec::new();
    let answer = context.node(address).and_then(|node| {
        let answer = await_answer(&mut node.client(NAME)?, timeout);
        node.poll_events(|event| match event {
            Event::Warning(warning) if warning.to_string().contains("MTU") => {
                findings.push(Finding::from_error("mtu", &warning, "use one MTU").into_warning());
            }
            _ => {}
        });
        answer
    });
    // A client is told only that there is no server, whichever of the two listens.
    let (listener, answers) = match address::is_fan_in(address) {
        true => (
            "subscriber, with `?listen=subscriber` and",
            "a subscriber or a publisher answers",
        ),
        false => ("publisher or server with", "a publisher answers"),
    };
    let firewall = match address::scheme(address).starts_with("rdma") {
        true => "; RoCE v2 needs UDP port 4791 open",
        false => ", and let that port through the firewall",
    };
    let fix = format!("start the {listener} the same scheme and port{firewall}");
    findings.push(match answer.map_err(|error| (error.kind(), error)) {
        Ok(_) | Err((ErrorKind::UnknownService, _)) => Finding::ok("listener", "a server answers"),
        Err((_, error)) if is_from_publisher(&error) => Finding::ok("listener", answers),
        Err((ErrorKind::Refused, error)) if !error.to_string().contains("version") => {
            Finding::note(
                "listener",
                format!("verbus answers, with a refusal: {error}"),
            )
        }
        Err((_, error)) => Finding::from_error("listener", &error, &fix),
    });
    findings
}

/// A client waits on where only a publisher listens, in case a server joins it. We need not.
fn await_answer(client: &mut Client, timeout: Duration) -> verbus::Result<usize> {
    let started = Instant::now();
    loop {
        match client.wait_for_server(timeout.min(Duration::from_millis(50))) {
            Err(error)
                if error.kind() == ErrorKind::TimedOut
                    && !is_from_publisher(&error)
                    && started.elapsed() < timeout => {}
            answer => return answer,
        }
    }
}

fn is_from_publisher(error: &verbus::Error) -> bool {
    error
        .to_string()
        .contains("there is no server at this address")
}
