//! Owning wrappers over libibverbs.
//!
//! Children keep their parents alive, so objects may be dropped in any order and on any thread.
//! A buffer or a span that is posted belongs to its [`SendQueue`] or [`RecvQueue`] until a completion
//! returns it; if the queue is dropped first, the buffer lives until the device has let go.
//!
//! Internal to verbus; not a stable interface.

mod cq;
mod custody;
mod datagram;
mod device;
mod error;
mod events;
pub mod extended;
pub mod fork;
mod gid;
mod memory;
mod probe;
mod qp;
mod recv;
mod registered;
mod send;
mod srq;
pub mod sys;
mod window;
mod window_trial;
mod work_id;
mod xrc;

pub use cq::{Completion, CompletionBatch, Cq, Status};
pub use datagram::{
    AddressHandle, Arrival, Attachment, DATAGRAM_MAX, DATAGRAM_PREFIX, GlobalPath, Path, RemoteQp,
    TrafficClass, restart_datagram_qp,
};
pub use device::{Device, ExtraContext, Limits, PortStatus, set_nonblocking};
pub use error::{Error, Result};
pub use events::{AsyncEvent, Watch};
pub use gid::{Gid, GidKind};
pub use memory::{Access, Pd, locked_memory_limit, registered_bytes};
pub use probe::ProbeMemory;
pub use qp::{Qp, QpCapacity, QpConfig, QpKind, inline_max};
pub use recv::RecvQueue;
pub use registered::Registered;
pub use send::{ConnectedPeer, Remote, RemoteSrq, SendQueue, SendTarget};
pub use srq::Srq;
pub use window::{Binding, Rights, Window};
pub use xrc::XrcDomain;
