//! This host's RDMA devices, and which of them reach an address.
//!
//! ```
//! for device in verbus::devices::list()? {
//!     for port in &device.ports {
//!         let rate = port.rate.map(|rate| rate.to_string()).unwrap_or_default();
//!         println!("{} port {}: {} {rate}", device.name, port.number, port.state);
//!     }
//! }
//! # Ok::<(), verbus::Error>(())
//! ```
//!
//! To dial through a device of your choice, put its name or a path's source in `?source=`:
//!
//! ```
//! use std::time::Duration;
//!
//! fn by_widest_packets(address: &str) -> verbus::Result<Option<String>> {
//!     let paths = verbus::devices::reaching(address, Duration::from_secs(1))?;
//!     let best = paths.iter().max_by_key(|path| path.mtu);
//!     Ok(best.map(|path| format!("{address}?source={}", path.source)))
//! }
//! assert_eq!(by_widest_packets("rdma://127.0.0.1:7000")?, None); // loopback has no device
//! # Ok::<(), verbus::Error>(())
//! ```

pub use verbus_transport::devices::{
    Device, Gid, Link, Path, Port, PortState, Rate, Speed, list, reaching,
};
