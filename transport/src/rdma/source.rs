//! The `source` option: which of this host's addresses to dial from.

use std::net::IpAddr;

use super::errors::devices;
use crate::error::{Error, ErrorKind, Result};

/// The address that `source` names, in the family of `destination`.
pub(crate) fn resolve(source: &str, destination: IpAddr) -> Result<IpAddr> {
    let invalid = |why: String| Error::new(ErrorKind::Invalid, format!("source={source}: {why}"));
    let suits = |ip: &IpAddr| ip.is_ipv4() == destination.is_ipv4();
    if let Ok(ip) = source.trim_matches(['[', ']']).parse() {
        let wrong_family = || {
            invalid(format!(
                "it cannot reach {destination}, of the other family"
            ))
        };
        return Some(ip).filter(suits).ok_or_else(wrong_family);
    }
    let devices = devices()?;
    let Some(device) = devices.iter().find(|device| device.name() == source) else {
        let names: Vec<_> = devices.iter().map(|device| device.name()).collect();
        let names = names.join(", ");
        return Err(invalid(format!(
            "neither an IP address nor a device; there are: {names}"
        )));
    };
    let gids = device.gids().unwrap_or_default();
    let on_ethernet = gids.iter().filter(|gid| gid.interface_index != 0);
    on_ethernet
        .filter(|gid| !gid.address.is_unicast_link_local())
        .map(|gid| gid.address.to_canonical())
        .find(suits)
        .ok_or_else(|| invalid(format!("the device has no IP address like {destination}")))
}
