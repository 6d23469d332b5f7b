//! Which fabrics work, found by starting each. So the errors are those that an application gets.

use verbus::devices::Device;
use verbus::{Context, ErrorKind, NodeOptions};

use super::devices::is_usable;
use super::host::Host;
use super::report::{Finding, Report};
use crate::address;

/// A name that no application uses, for a topic, a pattern or a service.
pub const NAME: &str = "verbus.doctor";

/// The limit that verbus's default sizes are made for.
const LOCKED_MEMORY_ENOUGH: u64 = 8 << 20;

pub fn try_each(context: &Context, host: &Host, devices: &[Device], report: &mut Report) {
    let shm = format!("shm://doctor-{}", std::process::id());
    for (scheme, address) in [
        ("shm", &*shm),
        ("tcp", "tcp://127.0.0.1:0"),
        ("udp", "udp://239.255.0.1:9?iface=lo&ttl=0&counted=off"),
    ] {
        match start(context, address) {
            Ok(()) => report.fabrics.push(scheme),
            Err(error) => {
                let fix = "see docs/troubleshooting.md";
                report
                    .findings
                    .push(Finding::from_error(scheme, &error, fix));
            }
        }
    }

    let usable: Vec<_> = devices.iter().filter(|device| is_usable(device)).collect();
    let started = (!usable.is_empty()).then(|| start(context, "rdma://0.0.0.0:0"));
    report.findings.push(match &started {
        Some(Err(error)) if error.kind() == ErrorKind::Exhausted => Finding::from_error(
            "locked memory",
            error,
            "raise it with `ulimit -l unlimited`",
        ),
        _ => locked_memory(host.locked_memory_limit(), !devices.is_empty()),
    });
    match started {
        Some(Ok(())) => {
            let any = |has: fn(&Device) -> bool| usable.iter().any(|device| has(device));
            report.fabrics.push("rdma");
            report
                .fabrics
                .extend(any(|it| it.xrc).then_some("rdma+xrc"));
            report
                .fabrics
                .extend(any(|it| it.datagrams).then_some("rdma+ud"));
            report
                .fabrics
                .extend(any(|it| it.groups_max > 0).then_some("rdma+mc"));
        }
        Some(Err(error)) if error.kind() != ErrorKind::Exhausted => {
            let fix = "look for the driver's reason in `dmesg`";
            report
                .findings
                .push(Finding::from_error("rdma", &error, fix));
        }
        _ => {}
    }
}

/// Starts an endpoint that lets nobody in and sends nothing.
fn start(context: &Context, address: &str) -> verbus::Result<()> {
    if address::is_group(address) {
        return context.node(address)?.subscriber(NAME).map(drop);
    }
    let closed = NodeOptions::new().accept(|_, _| Err("this is `verbus doctor`".into()));
    let node = context.node_with(&address::with_option(address, "grace", "0s"), closed)?;
    node.publisher(NAME).map(drop)
}

fn locked_memory(limit: Option<u64>, has_device: bool) -> Finding {
    let summary = limit.map_or("unlimited".into(), |bytes| format!("{} KiB", bytes >> 10));
    match limit {
        Some(..LOCKED_MEMORY_ENOUGH) if has_device => Finding::warning(
            "locked memory",
            format!("{summary}, so RDMA has short queues and room for few threads"),
            "ulimit -l unlimited, or `memlock` in /etc/security/limits.conf",
        ),
        _ => Finding::ok("locked memory", summary),
    }
}
