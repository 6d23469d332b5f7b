//! A device's addresses.

use std::net::Ipv6Addr;
use std::{fmt, mem};

use rdma_sys as sys;

use crate::{Device, Error, Result, extended};

/// `struct ibv_gid_entry`, which headers before rdma-core 32 lack.
#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    gid: sys::ibv_gid,
    index: u32,
    port: u32,
    kind: u32,
    interface_index: u32,
}

unsafe extern "C" {
    /// What the inline `ibv_query_gid_table` calls; rdma-sys has neither.
    fn _ibv_query_gid_table(
        context: *mut sys::ibv_context,
        entries: *mut Entry,
        count: usize,
        flags: u32,
        entry_size: usize,
    ) -> isize;
}

/// The protocol that a GID speaks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand. An iWARP port reports its MAC address as one of these.
    InfiniBand,
    /// RoCE in Ethernet frames, which no router forwards.
    RoceV1,
    /// RoCE in UDP.
    RoceV2,
}

impl fmt::Display for GidKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// One address of one port.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Gid {
    /// The port.
    pub port: u8,
    /// Its place in the port's table, which changes as addresses come and go.
    pub index: u32,
    /// The GID. On RoCE it is an IP address, mapped if that is IPv4.
    pub address: Ipv6Addr,
    /// Its protocol.
    pub kind: GidKind,
    /// The kernel's number for its network interface; 0 if it has none.
    pub interface_index: u32,
}

impl Device {
    /// Asks for the GIDs that its ports have now.
    pub fn gids(&self) -> Result<Vec<Gid>> {
        let mut room = 0;
        for port in 1..=self.attributes().phys_port_cnt {
            room += extended::query_port(self, port)?.gid_tbl_len.max(1) as usize;
        }
        // SAFETY: an entry is all integers, and the library writes at most `room` of them.
        unsafe {
            let mut entries: Vec<Entry> = vec![mem::zeroed(); room];
            let (context, size) = (self.as_raw(), size_of::<Entry>());
            let count = _ibv_query_gid_table(context, entries.as_mut_ptr(), room, 0, size);
            Error::check("ibv_query_gid_table", -count.min(0) as i32)?;
            let gids = entries.iter().take(count as usize).map(|entry| Gid {
                port: entry.port as u8,
                index: entry.index,
                address: entry.gid.raw.into(),
                kind: match entry.kind {
                    1 => GidKind::RoceV1,
                    2 => GidKind::RoceV2,
                    _ => GidKind::InfiniBand,
                },
                interface_index: entry.interface_index,
            });
            Ok(gids.collect())
        }
    }
}
