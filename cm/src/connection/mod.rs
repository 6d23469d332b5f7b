//! What RC and XRC connections have in common: their state, and the steps that both take.
//!
//! ```text
//! dialled   ResolvingAddress -> ResolvingRoute -> Connecting -+
//!                                                             +-> Live -> Ending -> Ended
//! accepted                      ReadyToAccept  -> Accepting  -+
//! ```

mod accept;
mod dial;
mod event;
mod queues;
mod state;
mod table;
mod teardown;

pub use accept::ConnectRequest;
pub(crate) use dial::{initiator_id, same_host};
pub use event::{ManagerEvent, NewConnection, Slot};
pub use queues::{ConnectionCounts, QueueSource, Queues, Receives, XrcSrq};
pub(crate) use queues::{Need, Reservation};
pub(crate) use state::{CmConnection, ConnectionState, IdRole};
pub(crate) use table::ConnectionTable;
