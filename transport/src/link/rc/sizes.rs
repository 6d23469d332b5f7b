//! The sizes of the queues on one device, and of the pieces of READs and WRITEs.

use verbus_proto::rc::sizes::{Capacity, Chosen, Sizes};
use verbus_verbs::{Device, locked_memory_limit};

use crate::config::Options;
use crate::devices::link_rate;

/// The longest piece, and how many of that length a link posts at once.
const PIECE_LEN: u32 = 4 << 20;
pub const PIECES_POSTED: usize = 4;

/// The longest window. mlx5 refuses the post of a longer one, which would end the connection.
pub const WINDOW_LEN_MAX: usize = 1 << 31;

pub fn chosen(options: &Options) -> Chosen {
    Chosen {
        frame: options.frame.map(|frame| frame as u32),
        receives: options.receives,
        sends: options.sends,
    }
}

pub fn capacity(device: &Device) -> Capacity {
    let limits = device.limits();
    Capacity {
        link_rate: link_rate(device),
        locked_memory: locked_memory_limit(),
        qp_depth: limits.qp_depth,
        cq_depth: limits.cq_depth,
        srq_depth: limits.srq_depth,
    }
}

/// The sizes of a thread's first queues on the device.
pub fn for_device(device: &Device, chosen: Chosen) -> Sizes {
    Sizes::new(chosen, &capacity(device))
}

/// The longest READ or WRITE that is posted on any of the device's ports.
pub fn piece_len(device: &Device) -> usize {
    let ports = (1..=device.attributes().phys_port_cnt).filter_map(|it| device.port(it).ok());
    let limits = ports.map(|port| port.message_max).filter(|len| *len > 0);
    limits.fold(PIECE_LEN, u32::min) as usize
}
