//! An open device and what it can do.

use std::any::Any;
use std::ffi::CStr;
use std::os::fd::RawFd;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError, Weak};
use std::{fmt, mem};

use crate::events::Watchers;
use crate::{Error, Pd, Result, extended, sys};

/// `IBV_LINK_LAYER_ETHERNET`, which rdma-sys leaves out.
const LINK_LAYER_ETHERNET: u8 = 2;

/// The limits that a device reports. Ask for no more than these.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// Requests in one queue of a QP.
    pub qp_depth: u32,
    /// Entries in one CQ.
    pub cq_depth: u32,
    /// Receives in one SRQ; 0 if the device has no SRQs.
    pub srq_depth: u32,
    /// RDMA READs that one QP may have outstanding.
    pub reads_issued: u8,
    /// RDMA READs that one QP serves at once.
    pub reads_served: u8,
    /// Whether the device has XRC.
    pub xrc: bool,
}

/// The state of one port, as far as moving data needs it.
#[derive(Debug, Clone, Copy)]
pub struct PortStatus {
    /// Whether the port carries traffic.
    pub active: bool,
    /// Payload bytes in one packet.
    pub mtu: u32,
    /// Bytes in the longest request.
    pub message_max: u32,
    /// Whether it speaks RoCE or iWARP rather than InfiniBand.
    pub is_ethernet: bool,
}

/// An open device. There is one `Device` for each verbs context in the process.
pub struct Device {
    raw: NonNull<sys::ibv_context>,
    name: String,
    attributes: sys::ibv_device_attr,
    is_iwarp: bool,
    pub(crate) watchers: Watchers,
    /// Why it cannot bind memory windows, once that has been tried.
    pub(crate) bind_fault: OnceLock<Option<String>>,
    /// With strict ordering, and with relaxed.
    pub(crate) shared_pds: [Mutex<Weak<Pd>>; 2],
    _owner: Box<dyn Any + Send + Sync>,
}

// SAFETY: libibverbs is thread-safe, and the fields that we read never change.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

static OPEN: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

impl Device {
    /// Returns the `Device` of a context that someone else opened, as librdmacm does.
    ///
    /// # Safety
    /// `raw` is open now, and stays open while the result of `owner` lives.
    pub unsafe fn from_raw(
        raw: NonNull<sys::ibv_context>,
        owner: impl FnOnce() -> Result<Box<dyn Any + Send + Sync>>,
    ) -> Result<Arc<Self>> {
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        open.retain(|device| device.strong_count() > 0);
        let mut known = open.iter().filter_map(Weak::upgrade);
        if let Some(device) = known.find(|device| device.raw == raw) {
            return Ok(device);
        }
        prepare_for_fork();
        let owner = owner()?;
        // SAFETY: the context is open, it keeps its `device`, and zeros are valid attributes.
        let device = unsafe {
            let mut attributes = mem::zeroed();
            let status = sys::ibv_query_device(raw.as_ptr(), &mut attributes);
            Error::check("ibv_query_device", status)?;
            set_nonblocking(raw.as_ref().async_fd)?;
            let device = raw.as_ref().device;
            let name = CStr::from_ptr(sys::ibv_get_device_name(device));
            Arc::new(Self {
                raw,
                name: name.to_string_lossy().into_owned(),
                attributes,
                is_iwarp: (*device).transport_type == sys::ibv_transport_type::IBV_TRANSPORT_IWARP,
                watchers: Watchers::default(),
                bind_fault: OnceLock::new(),
                shared_pds: Default::default(),
                _owner: owner,
            })
        };
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    /// The context, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.raw.as_ptr()
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the device speaks iWARP, where the dialling side must send first.
    pub fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    /// Whether it is Soft-RoCE, whose vendor is one or the other by the kernel's age.
    pub fn is_soft_roce(&self) -> bool {
        !self.is_iwarp && matches!(self.attributes.vendor_id, 0 | 0xff_ffff)
    }

    /// Everything that the device reported when it was opened.
    pub fn attributes(&self) -> &sys::ibv_device_attr {
        &self.attributes
    }

    /// The limits that sizing queues needs.
    pub fn limits(&self) -> Limits {
        let reported = &self.attributes;
        let count = |value: i32| value.max(0) as u32;
        // 255 tells the connection manager to choose.
        let reads = |value: i32| value.clamp(0, 254) as u8;
        Limits {
            qp_depth: count(reported.max_qp_wr),
            cq_depth: count(reported.max_cqe),
            // cxgb4 reports a depth even where it has no SRQs.
            srq_depth: count(reported.max_srq_wr) * u32::from(reported.max_srq > 0),
            reads_issued: reads(reported.max_qp_init_rd_atom),
            reads_served: reads(reported.max_qp_rd_atom),
            xrc: reported.device_cap_flags & sys::ibv_device_cap_flags::IBV_DEVICE_XRC.0 != 0,
        }
    }

    /// Has the device hand its own multicast packets back to this host, while the result lives.
    ///
    /// mlx5 on Ethernet does that only while it has two user contexts, so this opens one more.
    pub fn enable_local_loopback(&self) -> Result<Option<ExtraContext>> {
        const MELLANOX: u32 = 0x02c9;
        match self.attributes.vendor_id {
            MELLANOX => self.open_again().map(Some),
            _ => Ok(None),
        }
    }

    /// Opens another context on the device.
    pub fn open_again(&self) -> Result<ExtraContext> {
        crate::fork::opening(|| {
            // SAFETY: our context keeps its `device`, and the new one is read while it is open.
            unsafe {
                let raw = sys::ibv_open_device(self.raw.as_ref().device);
                let raw = Error::non_null("ibv_open_device", raw)?;
                crate::fork::withhold(raw.as_ref().cmd_fd);
                crate::fork::withhold(raw.as_ref().async_fd);
                Ok(ExtraContext(raw))
            }
        })
    }

    /// Asks for the present state of a port. That is a slow firmware command on an adapter.
    /// Ports count from 1.
    pub fn port(&self, number: u8) -> Result<PortStatus> {
        let port = extended::query_port(self, number)?;
        Ok(PortStatus {
            active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            mtu: 128 << port.active_mtu.min(sys::ibv_mtu::IBV_MTU_4096),
            message_max: port.max_msg_sz,
            is_ethernet: port.link_layer == LINK_LAYER_ETHERNET,
        })
    }
}

/// A context that is only held open.
pub struct ExtraContext(NonNull<sys::ibv_context>);

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for ExtraContext {}

impl Drop for ExtraContext {
    fn drop(&mut self) {
        // SAFETY: it is ours, and nothing was made in it.
        unsafe { sys::ibv_close_device(self.0.as_ptr()) };
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name)
    }
}

/// Keeps the provider's own queues out of children on kernels that need it. The library does
/// nothing where the kernel copies pinned pages on fork.
fn prepare_for_fork() {
    static ONCE: Once = Once::new();
    // It fails only if the application registered memory before us. Our pools are safe even
    // then, since they are never mapped into a child.
    // SAFETY: no preconditions.
    ONCE.call_once(|| _ = unsafe { sys::ibv_fork_init() });
}

/// Makes reads of an event descriptor fail with `EAGAIN` rather than wait.
pub fn set_nonblocking(fd: RawFd) -> Result<()> {
    // SAFETY: these commands take and return plain integers.
    let status = unsafe {
        match libc::fcntl(fd, libc::F_GETFL) {
            -1 => -1,
            flags => libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK),
        }
    };
    Error::check("fcntl", status)
}
