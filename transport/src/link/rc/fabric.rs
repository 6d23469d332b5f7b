//! The `Fabric` trait on RC and XRC.

use std::collections::{HashMap, HashSet};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::time::Instant;

use verbus_cm::error::check_not_loopback;
use verbus_cm::{Slot, device, xrc};
use verbus_mempool::user::Span;
use verbus_verbs::{Device, Rights};

use super::channel::{Channel, Command, ControlEvent, LinkOrigin};
use super::control::{ControlTask, Listen, QueueSets};
use super::engine::{AliasedBox, Engine, FastPath, Polled};
use crate::config::{Address, Scheme};
use crate::error::{Error, ErrorKind, Result};
use crate::link::{
    Fabric, FabricContext, Frame, LinkEvent, LinkId, LinkRequestId, RemoteMemory, ServiceId,
    Transfer, Window,
};
use crate::runtime::Runtime;
use crate::runtime::control::TaskHandle;
use crate::runtime::wakeup::Wakeup;

/// One thread's links on `rdma://` and `rdma+xrc://`.
pub struct RdmaFabric {
    // Dropped in this order: no new requests, then no connection manager, then the queues.
    listens: HashMap<LinkRequestId, Listen>,
    _control: TaskHandle,
    engine: AliasedBox<Engine>,
    polled: AliasedBox<Polled>,
    /// Addresses that have passed the checks, which are too slow for every redial.
    dialled: HashSet<String>,
    queues: QueueSets,
    runtime: Arc<Runtime>,
}

impl RdmaFabric {
    /// Starts the fabric's task on the control thread. Fails on a host with no RDMA device.
    pub fn new(FabricContext { runtime, wakeup }: FabricContext) -> Result<Self> {
        device::require_some()?;
        let task_wakeup = Wakeup::new().map_err(|cause| Error::io("make an eventfd", cause))?;
        let (inbox, commands) = (Channel::new(wakeup), Channel::new(Arc::new(task_wakeup)));
        let queues = QueueSets::new(Arc::clone(&inbox));
        let task = ControlTask::new(&runtime, queues.clone(), commands.clone(), inbox.clone())?;
        Ok(Self {
            listens: HashMap::new(),
            _control: runtime.control.spawn(task),
            engine: AliasedBox::new(Engine::new(inbox, commands)),
            polled: AliasedBox::new(Polled::default()),
            dialled: HashSet::new(),
            queues,
            runtime,
        })
    }

    /// Fails if no connection on any of `devices` could work. Returns a warning if XRC was asked
    /// for and RC will be used.
    fn check(&self, address: &Address, devices: &[Arc<Device>]) -> Result<Option<Error>> {
        let warning = xrc::check_devices(devices, &address.cm_config())?;
        if let Some(device) = devices.first() {
            self.queues.check_limit(device, &address.options)?;
        }
        Ok(warning)
    }
}

fn origin(request_id: LinkRequestId, address: &Address) -> LinkOrigin {
    LinkOrigin {
        request_id,
        address: Arc::new(address.clone()),
        server: None,
    }
}

impl Fabric for RdmaFabric {
    fn listen(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<u16> {
        check_not_loopback(address.socket.ip())?;
        let devices = match address.socket.ip().is_unspecified() {
            true => device::require_some()?,
            false => vec![device::device_of(address.socket, &address.cm_config())?],
        };
        let warning = self.check(address, &devices)?;
        let mut origin = origin(request_id, address);
        let service = (origin.clone(), Arc::clone(&self.engine.commands));
        let listen = Listen::open(&self.runtime, service_id, service)?;
        let port = listen.port();
        // With several devices, only a request shows which of them needs queues.
        if let [device] = &devices[..] {
            origin.server = Some(address.with_port(port).socket);
            let is_xrc = address.scheme == Scheme::Xrc && device.limits().xrc;
            self.queues.prepare(device, is_xrc, &origin)?;
        }
        if let Some(warning) = warning {
            (self.engine.inbox).send(ControlEvent::Warning(request_id, warning));
        }
        self.listens.insert(request_id, listen);
        Ok(port)
    }

    fn dial(
        &mut self,
        request_id: LinkRequestId,
        address: &Address,
        service_id: ServiceId,
    ) -> Result<()> {
        let ip = address.socket.ip();
        check_not_loopback(ip)?;
        if ip.is_unspecified() {
            let message = format!(
                "{ip} is only for listening; dial an address of the listener's RDMA interface"
            );
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if !self.dialled.contains(&address.with_query()) {
            device::source_address(address.socket, &address.cm_config())?;
            // The connection manager warns of a fall-back, once it knows the device.
            self.check(address, &device::require_some()?)?;
            self.dialled.insert(address.with_query());
        }
        (self.engine.commands).send(Command::Dial(service_id, origin(request_id, address)));
        Ok(())
    }

    fn cancel(&mut self, request_id: LinkRequestId) {
        self.listens.remove(&request_id);
        self.engine.commands.send(Command::Cancel(request_id));
    }

    fn poll(&mut self, events: &mut Vec<LinkEvent>) -> usize {
        self.engine.poll(&mut self.polled, events)
    }

    #[inline]
    fn claim(&mut self, link: LinkId, _want: usize) -> Option<&mut [u8]> {
        self.engine.claim(link as Slot)
    }

    #[inline]
    fn commit(&mut self, link: LinkId, len: usize) {
        self.engine.commit(link as Slot, len);
    }

    #[inline]
    fn flush(&mut self, link: LinkId) {
        self.engine.flush(link as Slot);
    }

    #[inline]
    fn release(&mut self, link: LinkId, frame: Frame) {
        self.engine.release(link as Slot, frame);
    }

    fn can_offer(&mut self, link: LinkId, body: &Span) -> bool {
        self.engine.can_offer(link as Slot, body).is_some()
    }

    fn offer(&mut self, link: LinkId, record: &[u8], body: &Span) -> bool {
        self.engine.offer(link as Slot, record, body).is_some()
    }

    fn take_offer(&mut self, link: LinkId, into: Option<Span>) {
        self.engine.take_offer(link as Slot, into);
    }

    fn remote_memory(&mut self, link: LinkId) -> Option<&mut dyn RemoteMemory> {
        self.engine.has_one_sided(link as Slot).then_some(self)
    }

    fn fast_path(&mut self, link: LinkId) -> Option<FastPath> {
        FastPath::new(&self.engine, &self.polled, link as Slot)
    }

    fn is_drained(&mut self, link: LinkId) -> bool {
        self.engine.is_drained(link as Slot)
    }

    fn close(&mut self, link: LinkId) {
        self.engine.close(link as Slot);
    }

    fn tick(&mut self, now: Instant) -> Option<Instant> {
        self.engine.tick(now)
    }

    fn arm(&mut self, descriptors: &mut Vec<RawFd>) {
        self.engine.arm(descriptors);
    }

    fn woken(&mut self) {
        self.engine.woken();
    }
}

impl RemoteMemory for RdmaFabric {
    fn expose(&mut self, link: LinkId, span: &Span, reads: bool, writes: bool) -> Option<Window> {
        let remote = (self.engine).expose(link as Slot, span, Rights { reads, writes })?;
        Some(Window {
            address: remote.address,
            key: remote.key,
        })
    }

    fn revoke(&mut self, link: LinkId, window: Window) {
        self.engine.revoke(link as Slot, window.key);
    }

    fn can_transfer(&mut self, link: LinkId, local: &Span) -> bool {
        self.engine.register(link as Slot, local).is_some()
    }

    fn transfer(&mut self, link: LinkId, transfer: Transfer) -> Option<Transfer> {
        self.engine.transfer(link as Slot, transfer)
    }
}
