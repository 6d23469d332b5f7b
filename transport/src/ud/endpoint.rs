//! Binding ids as an address says.

use std::sync::Arc;

use verbus_cm::{Channel, Id, PortSpace};

use crate::address::Address;
use crate::error::{Error, Result};

pub(super) fn open_channel() -> Result<Arc<Channel>> {
    crate::devices::require_some()?;
    Channel::new().map_err(|cause| Error::io("open the RDMA connection manager", cause))
}

pub(super) fn listen(channel: &Arc<Channel>, address: &Address, ports: PortSpace) -> Result<Id> {
    let failed = |cause: verbus_cm::Error| {
        Error::io("listen", std::io::Error::from_raw_os_error(cause.errno))
    };
    let id = Id::new(channel, ports).map_err(failed)?;
    id.bind(address.for_cm(address.socket, ports))
        .map_err(failed)?;
    id.listen(address.options.backlog).map_err(failed)?;
    Ok(id)
}

pub(super) fn dialler(channel: &Arc<Channel>, address: &Address, ports: PortSpace) -> Result<Id> {
    let failed = |cause| Error::io("dial", cause);
    let id = Id::new(channel, ports).map_err(failed)?;
    if let Some(local) = crate::rdma::source::resolve(address)? {
        id.bind(address.for_cm(local, ports)).map_err(failed)?;
    }
    if let Some(tos) = address.options.tos {
        id.set_type_of_service(tos).map_err(failed)?;
    }
    Ok(id)
}
