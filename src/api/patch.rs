//! Merge patches, and strategic merge patches of a Pod's or a Node's status.

use serde_json::{Map, Value};

use super::Malformed;

/// The kinds of patch that the hub can apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PatchType {
    Merge,
    Strategic,
}

impl PatchType {
    /// `None` for any other kind of patch.
    pub fn from_media_type(media_type: &str) -> Option<Self> {
        match media_type.split(';').next()?.trim() {
            "application/merge-patch+json" => Some(Self::Merge),
            "application/strategic-merge-patch+json" => Some(Self::Strategic),
            _ => None,
        }
    }

    /// The field that identifies the elements of a list that is merged rather than replaced. Lists
    /// inside container statuses are never reached, because those are replaced whole.
    fn merge_key(self, list: &str) -> Option<&'static str> {
        match (self, list) {
            (Self::Merge, _) => None,
            (_, "conditions" | "addresses") => Some("type"),
            (_, "podIPs" | "hostIPs") => Some("ip"),
            (_, "resourceClaimStatuses") => Some("name"),
            (_, "nodeAllocatableResourceClaimStatuses") => Some("resourceClaimName"),
            _ => None,
        }
    }

    /// Patches `target` in place. After an error its content is unspecified.
    pub fn apply(self, target: &mut Value, patch: &Value) -> Result<(), Malformed> {
        let Value::Object(patch) = patch else {
            *target = patch.clone();
            return Ok(());
        };
        let directive = |name: &str| patch.get(name).filter(|_| self == Self::Strategic);
        let mut fields = match (target.take(), directive("$patch").and_then(Value::as_str)) {
            (_, Some("delete")) => return Ok(()),
            (Value::Object(fields), None | Some("merge")) => fields,
            _ => Map::new(),
        };
        if let Some(Value::Array(kept)) = directive("$retainKeys") {
            fields.retain(|name, _| kept.iter().any(|kept| kept == name));
        }
        for (name, value) in patch.iter().filter(|(name, _)| self == Self::Merge || !name.starts_with('$')) {
            let field = fields.entry(name).or_insert(Value::Null);
            match (self.merge_key(name), value) {
                (Some(key), Value::Array(elements)) => self.merge_list(field, elements, key)?,
                _ => self.apply(field, value)?,
            }
            if field.is_null() {
                fields.shift_remove(name);
            }
        }
        for (name, field) in &mut fields {
            if let (Some(key), Value::Array(list), Some(Value::Array(order))) =
                (self.merge_key(name), field, directive(&format!("$setElementOrder/{name}")))
            {
                list.sort_by_key(|element| {
                    order.iter().position(|named| named[key] == element[key]).unwrap_or(usize::MAX)
                });
            }
        }
        *target = fields.into();
        Ok(())
    }

    fn merge_list(self, target: &mut Value, patch: &[Value], key: &str) -> Result<(), Malformed> {
        let replaces = |element: &Value| element["$patch"] == "replace" && element[key].is_null();
        if patch.iter().any(replaces) {
            *target = patch.iter().filter(|element| !replaces(element)).cloned().collect();
            return Ok(());
        }
        let mut list = if let Value::Array(list) = target.take() { list } else { Vec::new() };
        for element in patch {
            if element[key].is_null() {
                return Err(Malformed(format!("an element of a patched list lacks its merge key {key:?}")));
            }
            let index = list.iter().position(|held| held[key] == element[key]).unwrap_or_else(|| {
                list.push(Value::Null);
                list.len() - 1
            });
            self.apply(&mut list[index], element)?;
        }
        list.retain(|element| !element.is_null());
        *target = if list.is_empty() { Value::Null } else { list.into() };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn kubelets_patch_after_a_reboot() {
        let mut status = json!({
            "conditions": [{"type": "Ready", "status": "False", "reason": "x"}, {"type": "Custom", "status": "True"}],
            "podIPs": [{"ip": "10.0.0.1"}], "containerStatuses": [{"name": "a"}, {"name": "b"}],
        });
        let patch = json!({
            "$setElementOrder/conditions": [{"type": "New"}, {"type": "Ready"}, {"type": "Custom"}],
            "conditions": [{"type": "Ready", "status": "True", "reason": null}, {"type": "New"}],
            "podIPs": [{"ip": "10.0.0.2"}, {"$patch": "delete", "ip": "10.0.0.1"}], "containerStatuses": [{"name": "a"}],
        });
        PatchType::Strategic.apply(&mut status, &patch).unwrap();
        let expected = json!({
            "conditions": [{"type": "New"}, {"type": "Ready", "status": "True"}, {"type": "Custom", "status": "True"}],
            "podIPs": [{"ip": "10.0.0.2"}], "containerStatuses": [{"name": "a"}],
        });
        assert_eq!(status, expected);
    }

    #[test]
    fn a_list_is_replaced_on_request_and_by_a_plain_merge_patch() {
        let new = json!({"type": "InternalIP", "address": "b"});
        for (patch_type, list) in
            [(PatchType::Strategic, json!([new, {"$patch": "replace"}])), (PatchType::Merge, json!([new]))]
        {
            let mut status = json!({"addresses": [{"type": "Hostname", "address": "a"}]});
            patch_type.apply(&mut status, &json!({"addresses": list})).unwrap();
            assert_eq!(status, json!({"addresses": [new]}));
        }
    }
}
