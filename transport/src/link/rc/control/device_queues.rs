//! The CQ, SRQ and buffers that one thread's links on one device share.
//!
//! Sets of them are added as connections come, and go with their last. On a device with no SRQ,
//! each connection gets a set of its own.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use verbus_cm::error::{failed, not_locked, too_many_connections};
use verbus_cm::rc::{LaneRegistry, LockFile};
use verbus_cm::{QueueSource, Queues, Receives, xrc};
use verbus_mempool::{Buffer, SizeClass};
use verbus_proto::rc::sizes::{Chosen, Sizes};
use verbus_verbs::{
    Access, Cq, Device, Pd, Qp, RecvQueue, Srq, locked_memory_limit, registered_bytes,
};

use crate::config::Options;
use crate::error::{Error, ErrorKind, Result};
use crate::link::rc::channel::{Channel, ControlEvent, LinkOrigin};
use crate::link::rc::sizes;
use crate::link::rc::state::PolledQueues;
use crate::runtime::discovery::DiscoveryDir;
use crate::util::lock;

/// The fewest connections that queues are added for, when locked memory is short.
const ADDED_MIN: u32 = 16;

/// What kind of SRQ the queues have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum SrqKind {
    Rc,
    /// XRC, in a domain of its own.
    Xrc,
    /// XRC, in the domain of the lanes that serve this address.
    XrcLanes(SocketAddr),
}

/// Connections share queues if they agree in all this.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Spec {
    kind: SrqKind,
    chosen: Chosen,
    is_relaxed: bool,
    vector: Option<u32>,
}

impl Spec {
    fn of(is_xrc: bool, origin: &LinkOrigin) -> Self {
        let options = &origin.address.options;
        let kind = match (is_xrc, origin.server) {
            (false, _) => SrqKind::Rc,
            (true, Some(server)) if options.lanes > 1 => SrqKind::XrcLanes(server),
            (true, _) => SrqKind::Xrc,
        };
        Self::new(kind, options)
    }

    fn new(kind: SrqKind, options: &Options) -> Self {
        Self {
            kind,
            chosen: sizes::chosen(options),
            is_relaxed: options.relaxed,
            vector: options.vector,
        }
    }
}

/// The control thread's half. The engine has the [`PolledQueues`].
struct DeviceQueues {
    queues: Arc<Queues>,
    spec: Spec,
    sizes: Sizes,
    /// Until the engine has them.
    buffers: Vec<Buffer>,
    /// If so they take no more connections, and are dropped after their last.
    is_closed: bool,
    /// Whether they were made because the first were full. If so they too go with their last.
    is_added: bool,
    _domain_file: Option<LockFile>,
}

/// What new queues are for, and where they go.
#[derive(Clone, Copy)]
struct Plan<'a> {
    id: usize,
    device: &'a Arc<Device>,
    spec: Spec,
    /// Any other CQ that the thread has on the device.
    neighbour: Option<&'a Cq>,
}

impl<'a> Plan<'a> {
    fn alone(device: &'a Arc<Device>, spec: Spec) -> Self {
        Self {
            id: 0,
            device,
            spec,
            neighbour: None,
        }
    }
}

impl DeviceQueues {
    fn first(plan: Plan<'_>) -> Result<Self> {
        Self::new(plan, sizes::for_device(plan.device, plan.spec.chosen))
    }

    /// Queues for connections beyond the `existing` ones: for fewer, if memory is short.
    fn added(plan: Plan<'_>, existing: u32) -> Result<Self> {
        let (capacity, spec) = (sizes::capacity(plan.device), plan.spec);
        let first = Sizes::new(spec.chosen, &capacity);
        let mut connections = first.connections_to_add(existing);
        loop {
            let sizes = first.added(connections, spec.chosen, &capacity);
            connections /= 2;
            match Self::new(plan, sizes) {
                Ok(made) => {
                    return Ok(Self {
                        is_added: true,
                        ..made
                    });
                }
                Err(error) if error.kind() == ErrorKind::Exhausted && connections >= ADDED_MIN => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn new(plan: Plan<'_>, sizes: Sizes) -> Result<Self> {
        let (id, device, spec, kind) = (plan.id, plan.device, plan.spec, plan.spec.kind);
        let pd = Pd::shared(device, spec.is_relaxed).map_err(failed)?;
        // The pool comes first: of all the ways to pass the limit, its error gives the whole need.
        let class = SizeClass {
            size: sizes.frame,
            count: sizes.receives + sizes.send_buffers,
        };
        let mut pool = pd.pool(&[class], Access::Local).map_err(not_locked)?;
        let cq_depth = match kind {
            SrqKind::Rc => sizes.cq_depth,
            // Each connection may have an initiator too.
            _ => sizes.cq_depth + sizes.connections * sizes.send_depth(),
        };
        let cq_depth = cq_depth.min(device.limits().cq_depth);
        let cq = match plan.neighbour {
            Some(neighbour) => neighbour.beside(cq_depth, spec.vector),
            None => Cq::on_vector(device, cq_depth, spec.vector),
        };
        let cq = cq.map_err(failed)?;
        let domain_file = match kind {
            SrqKind::XrcLanes(server) => Some(with_lanes(server, LaneRegistry::xrc_domain_file)?),
            _ => None,
        };
        let (receives, xrc) = match kind {
            SrqKind::Rc if device.limits().srq_depth == 0 => (Receives::Own(sizes.receives), None),
            SrqKind::Rc => (
                Receives::Shared(Srq::new(&pd, sizes.receives).map_err(failed)?),
                None,
            ),
            _ => xrc::create_srq(&pd, &cq, sizes.receives, domain_file.as_ref())
                .map(|(srq, xrc)| (Receives::Shared(srq), Some(xrc)))?,
        };
        Ok(Self {
            is_closed: matches!(receives, Receives::Own(_)),
            queues: Arc::new(Queues {
                id,
                pd,
                cq,
                receives,
                xrc,
                receive_len: sizes.frame,
                send_depth: sizes.send_depth(),
                connections_max: sizes.connections,
                connections: Default::default(),
            }),
            spec,
            sizes,
            buffers: std::iter::from_fn(|| pool.take(0)).collect(),
            is_added: false,
            _domain_file: domain_file,
        })
    }

    fn is_for(&self, device: &Arc<Device>, spec: Spec) -> bool {
        self.spec == spec && Arc::ptr_eq(self.queues.device(), device)
    }

    /// Posts the receives, and returns the event that gives the engine its half.
    fn start(&mut self, mut receives: RecvQueue) -> Result<ControlEvent> {
        let sizes = self.sizes;
        (self.buffers.drain(..sizes.receives as usize)).for_each(|it| receives.receive(it));
        receives.flush().map_err(failed)?;
        let send_buffers = std::mem::take(&mut self.buffers);
        let polled = PolledQueues::new(&self.queues, receives, send_buffers, sizes.shared_receives);
        Ok(ControlEvent::Queues(self.queues.id, Box::new(polled)))
    }
}

/// Makes device queues outside any connection, for tests of providers. The second value owns the
/// posted receives.
pub fn open_queues(
    device: &Arc<Device>,
    options: &Options,
    is_xrc: bool,
) -> Result<(Arc<Queues>, Box<dyn std::any::Any>)> {
    let kind = if is_xrc { SrqKind::Xrc } else { SrqKind::Rc };
    let mut made = DeviceQueues::first(Plan::alone(device, Spec::new(kind, options)))?;
    let receives = made.queues.srq().cloned().map(RecvQueue::shared);
    let polled = receives.map(|receives| made.start(receives)).transpose()?;
    Ok((made.queues, Box::new(polled)))
}

/// Runs `work` on the files by which the lanes of `server` find each other.
pub fn with_lanes<T>(
    server: SocketAddr,
    work: impl FnOnce(&LaneRegistry) -> std::io::Result<T>,
) -> Result<T> {
    let directory = DiscoveryDir::open()?;
    let outcome = LaneRegistry::open(&directory.entry(""), server).and_then(|it| work(&it));
    let path = directory.path().display();
    outcome.map_err(|cause| Error::io(format_args!("use the lanes' files in {path}"), cause))
}

/// All of one thread's device queues. A listener makes its own at once. The rest are made when a
/// connection shows which device it needs.
#[derive(Clone)]
pub struct QueueSets {
    /// By id. Those that have gone leave a gap for the next.
    made: Arc<Mutex<Vec<Option<DeviceQueues>>>>,
    inbox: Arc<Channel<ControlEvent>>,
}

impl QueueSets {
    pub fn new(inbox: Arc<Channel<ControlEvent>>) -> Self {
        let made = Arc::default();
        Self { made, inbox }
    }

    /// Fails now if the locked-memory limit would stop the first queues from being made later.
    pub fn check_limit(&self, device: &Arc<Device>, options: &Options) -> Result<()> {
        let spec = Spec::new(SrqKind::Rc, options);
        let bytes = sizes::for_device(device, spec.chosen).locked_bytes();
        let fits = locked_memory_limit().is_none_or(|limit| registered_bytes() + bytes <= limit);
        if fits || !lock(&self.made).is_empty() {
            return Ok(());
        }
        // A privileged process may pass the limit, so only trying tells.
        DeviceQueues::first(Plan::alone(device, spec)).map(drop)
    }

    /// Makes a listener's queues, unless the thread has them already.
    pub fn prepare(&mut self, device: &Arc<Device>, is_xrc: bool, tag: &LinkOrigin) -> Result<()> {
        let spec = Spec::of(is_xrc, tag);
        let is_in_use = |it: &DeviceQueues| it.is_for(device, spec) && !it.queues.is_unused();
        if lock(&self.made).iter().flatten().any(is_in_use) {
            return Ok(());
        }
        self.queues(device, is_xrc, tag).map(drop)
    }

    pub(super) fn sizes(&self, queues: &Queues) -> Sizes {
        let made = lock(&self.made);
        made[queues.id].as_ref().expect("kept while in use").sizes
    }

    /// Posts the receives of a connection that has no SRQ.
    pub(super) fn start_own(&self, queues: &Queues, qp: &Arc<Qp>) -> Result<()> {
        if let (None, Some(made)) = (queues.srq(), &mut lock(&self.made)[queues.id]) {
            self.inbox.send(made.start(RecvQueue::own(Arc::clone(qp)))?);
        }
        Ok(())
    }

    /// Drops the closed and the added queues whose last connection has gone.
    pub(super) fn retire_closed(&self) {
        for entry in lock(&self.made).iter_mut() {
            let gone = entry.take_if(|it| (it.is_closed || it.is_added) && it.queues.is_unused());
            if let Some(gone) = gone.filter(|it| it.buffers.is_empty()) {
                self.inbox.send(ControlEvent::Retire(gone.queues.id));
            }
        }
    }
}

impl QueueSource for QueueSets {
    type Tag = LinkOrigin;

    fn queues(
        &mut self,
        device: &Arc<Device>,
        is_xrc: bool,
        tag: &LinkOrigin,
    ) -> Result<Arc<Queues>> {
        let (mut made, spec) = (lock(&self.made), Spec::of(is_xrc, tag));
        let (mut existing, mut has_first) = (0, false);
        for each in made.iter_mut().flatten() {
            if !each.is_for(device, spec) {
                continue;
            }
            // Those that were made while the port had no link are too small for it.
            let is_unused = each.queues.is_unused();
            each.is_closed |= is_unused && each.sizes != sizes::for_device(device, spec.chosen);
            let count = each.queues.connection_count();
            if !each.is_closed && count < each.sizes.connections {
                return Ok(Arc::clone(&each.queues));
            }
            existing += count;
            has_first |= !each.is_closed && !each.is_added;
            if spec.chosen.receives.is_some() && existing >= each.sizes.connections {
                return Err(too_many_connections(existing));
            }
        }
        let id = made.iter().position(Option::is_none).unwrap_or(made.len());
        let mut cqs = made.iter().flatten().map(|it| &*it.queues.cq);
        let plan = Plan {
            id,
            neighbour: cqs.find(|cq| Arc::ptr_eq(cq.device(), device)),
            ..Plan::alone(device, spec)
        };
        let mut new = match has_first {
            true => DeviceQueues::added(plan, existing)?,
            false => DeviceQueues::first(plan)?,
        };
        let queues = Arc::clone(&new.queues);
        if let Some(srq) = queues.srq() {
            self.inbox
                .send(new.start(RecvQueue::shared(Arc::clone(srq)))?);
        }
        if id == made.len() {
            made.push(None);
        }
        made[id] = Some(new);
        Ok(queues)
    }

    fn discard(&mut self, has_failed: &dyn Fn(&Queues) -> bool) {
        for each in lock(&self.made).iter_mut().flatten() {
            each.is_closed |= has_failed(&each.queues);
        }
    }
}
