//! One listening port, shared by the publisher and the lanes of a context.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

pub use verbus_proto::wire::handshake::RejectReason;

use super::ServiceId;
use crate::config::{Address, Allowed, Scheme};
use crate::error::{Error, ErrorKind, Result};
use crate::runtime::control::TaskHandle;
use crate::util::{lock, log};

/// Who has each service id of a port, and whom it allows. `T` is how the listening task reaches
/// that thread.
pub struct ServiceTable<T> {
    open: Mutex<BTreeMap<ServiceId, (T, Allowed)>>,
    any_lane_turn: AtomicUsize,
}

impl<T: Clone> ServiceTable<T> {
    /// Everyone who listens on it.
    pub fn all(&self) -> Vec<T> {
        let open = lock(&self.open);
        open.values().map(|(target, _)| target.clone()).collect()
    }

    /// The first of them that `is_wanted`.
    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Option<T> {
        let open = lock(&self.open);
        let mut targets = open.values().map(|(target, _)| target);
        targets.find(|target| is_wanted(target)).cloned()
    }

    /// Refuses a host that no listener allows, which then learns nothing of what is here.
    pub fn screen(&self, host: IpAddr) -> Result<(), RejectReason> {
        let open = lock(&self.open);
        match open.values().next() {
            Some((_, first)) if !open.values().any(|(_, allowed)| allowed.admits(host)) => {
                check(first, host)
            }
            _ => Ok(()),
        }
    }

    /// Who takes a connection from `host` for `service_id`.
    pub fn route(&self, service_id: ServiceId, host: IpAddr) -> Result<T, RejectReason> {
        self.screen(host)?;
        let open = lock(&self.open);
        let found = if service_id == ServiceId::AnyLane {
            let lanes = open
                .range(ServiceId::Lane(0)..ServiceId::AnyLane)
                .map(|(_, lane)| lane);
            let turn = self.any_lane_turn.fetch_add(1, Ordering::Relaxed);
            lanes.clone().nth(turn % lanes.count().max(1))
        } else {
            open.get(&service_id)
        };
        let (target, allowed) = found.ok_or_else(|| {
            RejectReason::Absent(match service_id {
                ServiceId::Stream => "there is no publisher at this address".into(),
                ServiceId::Lane(lane) => format!("lane {lane} is not running at this address"),
                ServiceId::AnyLane => "there is no server at this address".into(),
            })
        })?;
        check(allowed, host).map(|()| target.clone())
    }
}

fn check(allowed: &Allowed, host: IpAddr) -> Result<(), RejectReason> {
    let checked = allowed.check(host).map_err(RejectReason::Refused);
    checked.inspect_err(|_| log!(info, %host, "refused, as `allow` does not list it"))
}

type PortKey = (Scheme, SocketAddr);
type SharedPort<T> = (Arc<ServiceTable<T>>, TaskHandle);

/// A context's listening ports on one kind of fabric. Get it from `Runtime::singleton`.
pub struct Listeners<T>(Mutex<HashMap<PortKey, SharedPort<T>>>);

impl<T> Default for Listeners<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Listeners<T> {
    /// Opens `service_id`, leading to `target`. If the port is new, `bind` binds it, starts the task
    /// that accepts on it, and returns the port's number with that task.
    pub fn open(
        self: &Arc<Self>,
        address: &Address,
        service_id: ServiceId,
        target: T,
        bind: impl FnOnce(Arc<ServiceTable<T>>) -> Result<(u16, TaskHandle)>,
    ) -> Result<ListenGuard<T>> {
        let mut ports = lock(&self.0);
        let target = (target, address.options.allow.clone());
        let mut port = (address.scheme, address.socket);
        if let Some((services, _)) = ports.get(&port) {
            let mut open = lock(&services.open);
            if open.contains_key(&service_id) {
                return Err(taken(service_id));
            }
            open.insert(service_id, target);
        } else {
            let open = Mutex::new(BTreeMap::from([(service_id, target)]));
            let services = Arc::new(ServiceTable {
                open,
                any_lane_turn: AtomicUsize::new(0),
            });
            let (number, task) = bind(Arc::clone(&services))?;
            port.1.set_port(number);
            ports.insert(port, (services, task));
        }
        Ok(ListenGuard {
            listeners: Arc::clone(self),
            port,
            service_id,
        })
    }
}

/// The error for a service id that another node has.
pub fn taken(service_id: ServiceId) -> Error {
    let message = match service_id {
        ServiceId::Lane(lane) => format!(
            "another node already serves lane {lane} here; give each its own `?lanes=N&lane=K`"
        ),
        _ => "another node already publishes here, or listens for publishers; share that node, or use another port".into(),
    };
    Error::new(ErrorKind::InUse, message)
}

/// Keeps a service id listening. The port closes with the last.
pub struct ListenGuard<T> {
    listeners: Arc<Listeners<T>>,
    port: PortKey,
    service_id: ServiceId,
}

impl<T> ListenGuard<T> {
    /// The port that is listened on.
    pub fn port(&self) -> u16 {
        self.port.1.port()
    }
}

impl<T> Drop for ListenGuard<T> {
    fn drop(&mut self) {
        // Held until the task has gone, so that nobody binds the port a moment too early.
        let mut ports = lock(&self.listeners.0);
        let was_last = ports.get(&self.port).is_some_and(|(services, _)| {
            let mut open = lock(&services.open);
            open.remove(&self.service_id);
            open.is_empty()
        });
        if was_last {
            ports.remove(&self.port);
        }
    }
}

/// Words a socket's failure to connect. TCP and UDP each have their own code for a lack of ports.
pub(crate) fn dial_error(cause: std::io::Error) -> Error {
    if !matches!(
        cause.raw_os_error(),
        Some(libc::EADDRNOTAVAIL | libc::EAGAIN)
    ) {
        return Error::io("connect", cause);
    }
    let message = "cannot connect: this host has no free port, or no address, to dial from; \
                   widen `sysctl net.ipv4.ip_local_port_range`, or check its addresses";
    Error::new(ErrorKind::Exhausted, message)
}
