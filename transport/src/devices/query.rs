//! Asking libibverbs and sysfs about devices.

use std::ffi::CStr;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use verbus_cm::device::{self, SYSFS, open_all};
use verbus_verbs::{self as verbs, GidKind, extended, sys};

use super::{Device, Gid, Link, Path, Port, PortState, Rate};
use crate::config::{Address, Scheme};
use crate::error::{Error, Result};

pub(super) fn list() -> Result<Vec<Device>> {
    let mut devices = open_all()?;
    devices.sort_by(|a, b| a.name().cmp(b.name()));
    let described = devices.iter().map(|device| {
        describe(device).map_err(|cause| Error::io(format!("query {}", device.name()), cause))
    });
    described.collect()
}

pub(super) fn paths(address: &Address, timeout: Duration) -> Result<Vec<Path>> {
    if address.scheme == Scheme::Shm {
        return Ok(Vec::new());
    }
    let config = verbus_cm::Config {
        timeout,
        ..address.cm_config()
    };
    let describe = |found: device::Reach| Path {
        device: found.device.name().into(),
        port: found.port,
        source: found.source,
        gid: found.gid.as_ref().map(describe_gid),
        mtu: found.mtu,
        is_default: found.is_default,
    };
    Ok(Vec::from_iter(
        device::reaching(address.socket, &config)?
            .into_iter()
            .map(describe),
    ))
}

fn describe(device: &Arc<verbs::Device>) -> verbs::Result<Device> {
    let (reported, gids) = (device.attributes(), device.gids()?);
    let limits = device.limits();
    let firmware = reported.fw_ver.iter().take_while(|&&byte| byte != 0);
    let numa_node = fs::read_to_string(format!("{SYSFS}/{}/device/numa_node", device.name()));
    let ports = (1..=reported.phys_port_cnt).map(|number| describe_port(device, number, &gids));
    Ok(Device {
        name: device.name().into(),
        firmware: firmware.map(|&byte| char::from(byte as u8)).collect(),
        // The kernel writes -1 where it does not know.
        numa_node: numa_node.ok().and_then(|text| text.trim().parse().ok()),
        inline_max: verbs::inline_max(device).ok(),
        requests_max: limits.qp_depth,
        completions_max: limits.cq_depth,
        shared_receives_max: limits.srq_depth,
        reads_max: limits.reads_issued.into(),
        windows: verbs::Pd::new(device).is_ok_and(|pd| verbs::Window::new(&pd).is_ok()),
        xrc: limits.xrc,
        datagrams: !device.is_iwarp(),
        groups_max: reported.max_mcast_grp.max(0) as u32,
        group_members_max: reported.max_mcast_qp_attach.max(0) as u32,
        ports: ports.collect::<verbs::Result<_>>()?,
    })
}

/// Bytes a second of the device's fastest port that has a link, or 0.
pub(crate) fn link_rate(device: &verbs::Device) -> u64 {
    let numbers = 1..=device.attributes().phys_port_cnt;
    let rates = numbers.filter_map(|number| describe_port(device, number, &[]).ok()?.rate);
    rates
        .map(|rate| (rate.data_gbps() * 1e9 / 8.0) as u64)
        .max()
        .unwrap_or(0)
}

pub(super) fn has_active_port(device: &verbs::Device) -> bool {
    let is_active =
        |number| describe_port(device, number, &[]).is_ok_and(|it| it.state == PortState::Active);
    (1..=device.attributes().phys_port_cnt).any(is_active)
}

fn describe_port(device: &verbs::Device, number: u8, gids: &[verbs::Gid]) -> verbs::Result<Port> {
    use sys::ibv_port_state::*;

    let reported = extended::query_port(device, number)?;
    let state = match reported.state {
        IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
        IBV_PORT_INIT | IBV_PORT_ARMED => PortState::Initializing,
        _ => PortState::Down,
    };
    let rate = Rate::from_codes(reported.active_speed, reported.active_width);
    let bytes = |code: u32| 128 << code.min(sys::ibv_mtu::IBV_MTU_4096);
    Ok(Port {
        number,
        link: match (device.is_iwarp(), device.port(number)?.is_ethernet) {
            (true, _) => Link::Iwarp,
            (false, true) => Link::Roce,
            (false, false) => Link::InfiniBand,
        },
        state,
        rate: rate.filter(|_| state != PortState::Down),
        mtu: bytes(reported.active_mtu),
        mtu_max: bytes(reported.max_mtu),
        gids: gids
            .iter()
            .filter(|gid| gid.port == number)
            .map(describe_gid)
            .collect(),
    })
}

fn describe_gid(gid: &verbs::Gid) -> Gid {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: the buffer has the size that the call needs, and it terminates what it writes.
    let interface = unsafe {
        let found = libc::if_indextoname(gid.interface_index, name.as_mut_ptr());
        (!found.is_null()).then(|| CStr::from_ptr(found).to_string_lossy().into_owned())
    };
    Gid {
        index: gid.index,
        address: gid.address,
        roce_version: match gid.kind {
            GidKind::InfiniBand => None,
            GidKind::RoceV1 => Some(1),
            GidKind::RoceV2 => Some(2),
        },
        interface,
    }
}
