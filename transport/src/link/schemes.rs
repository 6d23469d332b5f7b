//! Which fabric serves which scheme.

use crate::config::{Address, Scheme};
use crate::error::{Error, ErrorKind, Result};
use crate::link::datagram::{MulticastFabric, UdpPort, UdpUnicastPort, UnicastFabric};
use crate::link::local::LocalFabric;
use crate::link::tcp::TcpFabric;
use crate::link::{Fabric, FabricContext};

/// The scheme whose fabric carries `scheme`. A thread has one fabric for each result.
pub(crate) fn family(scheme: Scheme) -> Scheme {
    match scheme {
        Scheme::Xrc => Scheme::Rdma,
        other => other,
    }
}

/// Fails if this build or this host lacks the fabric of `address`.
pub(crate) fn check(address: &Address) -> Result<()> {
    match address.scheme.is_rdma() {
        #[cfg(feature = "rdma")]
        true => verbus_cm::device::require_some().map(drop),
        #[cfg(not(feature = "rdma"))]
        true => Err(built_without_rdma()),
        false => Ok(()),
    }
}

fn built_without_rdma() -> Error {
    Error::new(
        ErrorKind::Unsupported,
        "this build has no RDMA; build with the default feature `rdma`, or use tcp://, udp:// or shm://",
    )
}

/// Makes a thread's fabric for the family of `address`.
pub(crate) fn open(address: &Address, context: FabricContext) -> Result<Box<dyn Fabric>> {
    match family(address.scheme) {
        #[cfg(feature = "rdma")]
        Scheme::Rdma => Ok(Box::new(crate::link::rc::RdmaFabric::new(context)?)),
        Scheme::Shm => Ok(Box::new(LocalFabric::new(context)?)),
        Scheme::Tcp => Ok(Box::new(TcpFabric::new(context)?)),
        Scheme::Udp => Ok(Box::new(UnicastFabric::new(
            &context,
            UdpUnicastPort::new(&context)?,
        ))),
        Scheme::UdpMulticast => Ok(Box::new(MulticastFabric::<UdpPort>::new(context))),
        #[cfg(feature = "rdma")]
        Scheme::Multicast => Ok(Box::new(MulticastFabric::<
            crate::link::datagram::ud::GroupPort,
        >::new(context))),
        #[cfg(feature = "rdma")]
        Scheme::Ud => {
            let port = crate::link::datagram::ud::UnicastPort::new(&context)?;
            Ok(Box::new(UnicastFabric::new(&context, port)))
        }
        scheme if scheme.is_rdma() && !cfg!(feature = "rdma") => Err(built_without_rdma()),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            "this release does not have that fabric",
        )),
    }
}
