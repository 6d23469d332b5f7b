//! The control thread's side of the fabric: it runs the connection manager, and makes the queues
//! and buffers that the polling thread then uses.

mod device_queues;
mod listen;
mod task;

pub use device_queues::{QueueSets, open_queues};
pub use listen::Listen;
pub use task::ControlTask;
