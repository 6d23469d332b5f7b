//! What goes wrong in RDMA set-up, each with its fix.

use std::io;
use std::net::IpAddr;

pub use verbus_proto::error::{Error, ErrorKind, Result};

use crate::raw::Rejection;

/// Refuses a loopback address, which belongs to no device.
pub fn check_not_loopback(ip: IpAddr) -> Result<()> {
    if ip.is_loopback() {
        return Err(no_device_has(ip));
    }
    Ok(())
}

pub(crate) fn no_device_has(ip: IpAddr) -> Error {
    let fix = "use the address of an RDMA interface, as `verbus doctor` lists them";
    Error::new(
        ErrorKind::Invalid,
        format!("no RDMA device has the address {ip}; {fix}"),
    )
}

/// The error for a peer or a device that has gone.
pub fn lost(why: impl Into<String>) -> Error {
    Error::new(ErrorKind::PeerLost, why)
}

/// Explains a failed call into the RDMA libraries.
pub fn failed(error: verbus_verbs::Error) -> Error {
    let cause = io::Error::from_raw_os_error(error.errno);
    let unreachable = |what: &str| {
        let fix = "check the address, and that `rdma link` shows the port as active";
        Error::new(ErrorKind::Unreachable, format!("{what} ({cause}); {fix}"))
    };
    match error.call {
        _ if error == verbus_verbs::Error::FORKED => Error::new(
            ErrorKind::Unsupported,
            "this process was forked from one that had opened the RDMA devices, and cannot use \
             them; fork before the first RDMA node, or exec",
        ),
        _ if error == verbus_verbs::Error::NO_LIBRARY => {
            Error::new(ErrorKind::Unsupported, error.to_string())
        }
        "rdma_resolve_addr" => unreachable("no RDMA device reaches that host"),
        // RoCE routes by a network interface, and a native address names none.
        "rdma_resolve_route" if error.errno == libc::ENODEV => {
            let fix = "check that it is up, or with `family=ib` that the port is InfiniBand: \
                       RoCE takes only IP addresses";
            let message = format!("the RDMA port has no network interface for that host; {fix}");
            Error::new(ErrorKind::Unreachable, message)
        }
        "rdma_resolve_route" => unreachable("the fabric has no path to that host"),
        "rdma_connect" if matches!(error.errno, libc::ETIMEDOUT | libc::EHOSTUNREACH) => {
            unreachable("the host does not answer")
        }
        // iWARP reports a closed port as TCP does.
        "rdma_connect" if error.errno == libc::ECONNREFUSED => {
            Error::new(ErrorKind::Unreachable, Rejection::NoListener.to_string())
        }
        // Either limit gives this error, and the kernel does not say which.
        "rdma_create_qp" if error.errno == libc::ENOMEM => {
            let message = match verbus_verbs::locked_memory_limit() {
                Some(limit) => format!(
                    "no more queue pairs fit the locked-memory limit of {} KiB, or the device; \
                     try `ulimit -l unlimited`",
                    limit >> 10
                ),
                None => "the device has reached its limit of queue pairs; \
                         use `rdma+xrc://` or `rdma+ud://`, which need fewer"
                    .into(),
            };
            Error::new(ErrorKind::Exhausted, message)
        }
        "rdma_create_qp" | "ibv_create_cq" | "ibv_create_srq" | "ibv_create_srq_ex" => {
            not_locked(error.explain_locking(0))
        }
        call => Error::io(format_args!("complete {call}"), cause),
    }
}

/// Explains a failure to get registered memory.
pub fn not_locked(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::OutOfMemory => Error::new(ErrorKind::Exhausted, error.to_string()),
        _ => Error::io("set up the RDMA device", error),
    }
}

/// The error for a thread that has `limit` connections already.
pub fn too_many_connections(limit: u32) -> Error {
    let message = format!(
        "the thread already has its limit of {limit} connections; raise or remove `?receives=` at \
         its end"
    );
    Error::new(ErrorKind::Exhausted, message)
}
