//! A change to the parts of a Pod or a Node that add-ons own: its annotations, and the conditions that are not
//! kubelet's.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    Encoding, Field, Malformed, Object, Part, Resource, elements,
    schema::{self, Message},
    transcode,
};

const ANNOTATIONS: Field = Field("annotations", 12);
const STATUS: Field = Field("status", 3);
/// kubelet acts on these, and the API server does not let them change.
const FIXED_ANNOTATIONS: [&str; 2] = ["kubernetes.io/config.", "container.apparmor.security.beta.kubernetes.io/"];

/// Where a kind has its conditions, and which of them kubelet sets.
struct Layout {
    object: Message,
    condition: Message,
    conditions: Field,
    of_kubelet: &'static [&'static str],
}

const POD: Layout = Layout {
    object: schema::POD_AMENDED,
    condition: schema::POD_CONDITION,
    conditions: Field("conditions", 2),
    of_kubelet: &[
        "PodScheduled",
        "PodReadyToStartContainers",
        "Initialized",
        "ContainersReady",
        "Ready",
        "DisruptionTarget",
        "PodResizePending",
        "PodResizeInProgress",
        "AllContainersRestarting",
    ],
};

const NODE: Layout = Layout {
    object: schema::NODE_AMENDED,
    condition: schema::NODE_CONDITION,
    conditions: Field("conditions", 4),
    of_kubelet: &["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"],
};

impl Layout {
    fn of(resource: &Resource) -> &'static Self {
        if *resource == Resource::pods() { &POD } else { &NODE }
    }

    fn is_kubelets(&self, condition: &Value) -> bool {
        self.of_kubelet.contains(&type_of(condition))
    }

    /// The same in whichever encoding it came. It fails for one that kubelet could not decode.
    fn normalize(&self, condition: &Value) -> Result<Value, Malformed> {
        let wire = transcode::write_message(self.condition, condition)?;
        let condition = transcode::read_message(self.condition, &wire)?;
        let is_before_year_zero =
            |(name, value): (&String, &Value)| name.ends_with("Time") && value.to_string().starts_with("\"-");
        if !condition.contains_key("type") || condition.iter().any(is_before_year_zero) {
            return Err(Malformed::new("a condition has no type, or a time that is out of range"));
        }
        Ok(condition.into())
    }
}

fn type_of(condition: &Value) -> &str {
    condition["type"].as_str().unwrap_or_default()
}

/// What an add-on has changed. A null value stands for a removal.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Amendment {
    annotations: Map<String, Value>,
    /// By type.
    conditions: Map<String, Value>,
}

impl Amendment {
    /// What turns `old` into `new`, in these parts. The two may be in different encodings.
    pub fn between(resource: &Resource, old: &Object, new: &Object) -> Result<Self, Malformed> {
        let layout = Layout::of(resource);
        let old = Self::of(layout, old)?;
        let new = Self::of(layout, new)?;
        let annotations = difference(&old.annotations, new.annotations);
        if let Some(name) = annotations.keys().find(|name| FIXED_ANNOTATIONS.iter().any(|of| name.starts_with(of))) {
            return Err(Malformed(format!("the annotation {name:?} may not be changed")));
        }
        Ok(Self { annotations, conditions: difference(&old.conditions, new.conditions) })
    }

    /// All that the object has in these parts.
    fn of(layout: &Layout, object: &Object) -> Result<Self, Malformed> {
        let object = object.read(layout.object)?;
        let annotations = match &object["metadata"]["annotations"] {
            Value::Null => Map::new(),
            Value::Object(annotations) if annotations.values().all(Value::is_string) => annotations.clone(),
            _ => return Err(Malformed::new("the annotations are not a map of strings")),
        };
        let conditions = elements(&object["status"]["conditions"])
            .filter(|condition| !layout.is_kubelets(condition))
            .map(|condition| Ok((type_of(condition).to_owned(), layout.normalize(condition)?)))
            .collect::<Result<_, Malformed>>()?;
        Ok(Self { annotations, conditions })
    }

    /// Whether two objects differ in a part that no amendment covers.
    pub fn differ_elsewhere(resource: &Resource, old: &Value, new: &Value) -> bool {
        let rest = |object: &Value| {
            let mut rest = object.clone();
            if let Some(metadata) = rest.get_mut("metadata").and_then(Value::as_object_mut) {
                metadata.retain(|name, _| name != "annotations" && name != "resourceVersion");
            }
            if let Some(status) = rest.get_mut("status").and_then(Value::as_object_mut) {
                status.shift_remove("conditions");
            }
            let conditions = elements(&object["status"]["conditions"]);
            (rest, Vec::from_iter(conditions.filter(|of| Layout::of(resource).is_kubelets(of)).cloned()))
        };
        rest(old) != rest(new)
    }

    /// Whether two objects, in any encodings, have different labels.
    pub fn labels_differ(old: &Object, new: &Object) -> Result<bool, Malformed> {
        let labels = |object: &Object| {
            let object = object.read(schema::METADATA_ONLY)?;
            Ok::<_, Malformed>(object["metadata"]["labels"].as_object().cloned().unwrap_or_default())
        };
        Ok(labels(old)? != labels(new)?)
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.annotations.is_empty() && self.conditions.is_empty()
    }

    /// Whether it needs a write of the status.
    pub fn has_conditions(&self) -> bool {
        !self.conditions.is_empty()
    }

    /// Its length as JSON.
    pub fn size(&self) -> usize {
        json!(self).to_string().len()
    }

    /// This change and then a later one, as one.
    pub fn followed_by(&self, later: &Self) -> Self {
        let mut both = self.clone();
        both.annotations.extend(later.annotations.clone());
        both.conditions.extend(later.conditions.clone());
        both
    }

    /// What a later change leaves of this one.
    pub fn without(&self, later: &Self) -> Self {
        let mut left = self.clone();
        left.annotations.retain(|name, _| !later.annotations.contains_key(name));
        left.conditions.retain(|name, _| !later.conditions.contains_key(name));
        left
    }

    /// The object with this change, and with every other field as it was.
    pub fn apply(&self, resource: &Resource, object: &Object) -> Result<Object, Malformed> {
        if object.encoding() == Encoding::Json {
            let mut object = object.to_json()?;
            self.apply_to_json(&mut object);
            return Object::from_json(&object);
        }
        let layout = Layout::of(resource);
        let whole = Part::of(object);
        let metadata = replace_named(&whole.get(Field::METADATA)?, ANNOTATIONS, &self.annotations, |name, value| {
            whole.blank().with_text(Field("key", 1), name)?.with_text(Field("value", 2), value.as_str().unwrap_or(""))
        })?;
        let status = replace_named(&whole.get(STATUS)?, layout.conditions, &self.conditions, |_, condition| {
            Ok(Part::new(Encoding::Protobuf, transcode::write_message(layout.condition, condition)?.into()))
        })?;
        whole.with(Field::METADATA, &metadata)?.with(STATUS, &status)?.to_object()
    }

    /// As [`Self::apply`]. An object without metadata or a status gets none.
    pub fn apply_to_json(&self, object: &mut Value) {
        let metadata = object.get_mut("metadata").and_then(Value::as_object_mut);
        if let Some(metadata) = metadata.filter(|_| !self.annotations.is_empty()) {
            let mut annotations = metadata.get("annotations").and_then(Value::as_object).cloned().unwrap_or_default();
            annotations.extend(self.annotations.clone());
            annotations.retain(|_, value| !value.is_null());
            metadata.insert("annotations".into(), annotations.into());
        }
        let status = object.get_mut("status").and_then(Value::as_object_mut);
        if let Some(status) = status.filter(|_| self.has_conditions()) {
            let old = status.get("conditions").into_iter().flat_map(elements);
            let mut by_type = Map::from_iter(old.map(|condition| (type_of(condition).to_owned(), condition.clone())));
            by_type.extend(self.conditions.clone());
            status.insert("conditions".into(), by_type.into_values().filter(|value| !value.is_null()).collect());
        }
    }

    /// A merge patch that makes this change to exactly this version of the object.
    pub fn merge_patch_of(&self, object: &Value) -> Value {
        let version = &object["metadata"]["resourceVersion"];
        let mut patch = json!({"metadata": {"resourceVersion": version, "annotations": self.annotations}});
        if self.has_conditions() {
            let mut amended = object.clone();
            self.apply_to_json(&mut amended);
            patch["status"] = json!({"conditions": amended["status"]["conditions"]});
        }
        patch
    }
}

fn difference(old: &Map<String, Value>, mut new: Map<String, Value>) -> Map<String, Value> {
    let removed = Vec::from_iter(old.keys().filter(|name| !new.contains_key(*name)).cloned());
    new.retain(|name, value| old.get(name) != Some(value));
    new.extend(removed.into_iter().map(|name| (name, Value::Null)));
    new
}

/// For a protobuf list whose elements are named by their first field.
fn replace_named(
    message: &Part,
    list: Field,
    changes: &Map<String, Value>,
    encode: impl Fn(&str, &Value) -> Result<Part, Malformed>,
) -> Result<Part, Malformed> {
    let mut elements = Vec::new();
    for element in message.list(list)? {
        if !changes.contains_key(&element.text(Field("name", 1))?) {
            elements.push(element);
        }
    }
    for (name, value) in changes.iter().filter(|(_, value)| !value.is_null()) {
        elements.push(encode(name, value)?);
    }
    message.with_list(list, &elements)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNKNOWN_FIELD: &[u8] = b"\xfa\x3e\x05newer";

    fn pod(annotations: Value, conditions: Value) -> Value {
        json!({"metadata": {"name": "p", "annotations": annotations}, "status": {"conditions": conditions}})
    }

    fn encodings(pod: &Value) -> [Object; 2] {
        let wire = [&transcode::write_message(POD.object, pod).unwrap(), UNKNOWN_FIELD].concat();
        [Object::from_json(pod).unwrap(), Object::from_item(Encoding::Protobuf, &wire).unwrap()]
    }

    fn random_pod(rng: &mut fastrand::Rng) -> Value {
        let (mut annotations, mut conditions) = (Map::new(), vec![json!({"type": "Ready", "status": "True"})]);
        for name in ["a", "b", "c"] {
            if rng.bool() {
                annotations.insert(name.into(), ["", "1", "2"][rng.usize(..3)].into());
            }
            if rng.bool() {
                conditions.push(json!({"type": name, "status": rng.bool().to_string(), "lastProbeTime": null}));
            }
        }
        pod(annotations.into(), conditions.into())
    }

    #[test]
    fn two_changes_made_as_one_give_the_last_object_in_any_encodings() {
        let between = |old: &Object, new: &Object| Amendment::between(&Resource::pods(), old, new).unwrap();
        for mut rng in (0..300).map(fastrand::Rng::with_seed) {
            let pods = [(); 3].map(|()| encodings(&random_pod(&mut rng)));
            let mut any = |index: usize| &pods[index][rng.usize(..2)];
            let (first, second) = (between(any(0), any(1)), between(any(1), any(2)));
            for both in [first.followed_by(&second), second.followed_by(&first.without(&second))] {
                let amended = both.apply(&Resource::pods(), any(0)).unwrap();
                assert_eq!(between(&amended, any(2)), Amendment::default());
                assert_eq!(amended.read(POD.object).unwrap()["status"]["conditions"][0]["type"], "Ready");
                assert!(amended.encoding() == Encoding::Json || amended.bytes().ends_with(UNKNOWN_FIELD));
            }
        }
    }

    #[test]
    fn kubelets_conditions_are_no_part_of_it() {
        let [old, new] = ["True", "False"].map(|status| pod(json!({}), json!([{"type": "Ready", "status": status}])));
        let amendment = Amendment::between(&Resource::pods(), &encodings(&old)[0], &encodings(&new)[0]).unwrap();
        assert!(amendment.is_empty());
        assert!(Amendment::differ_elsewhere(&Resource::pods(), &old, &new));
        let amended = pod(json!({"a": "1"}), json!([{"type": "gate"}, {"type": "Ready", "status": "True"}]));
        assert!(!Amendment::differ_elsewhere(&Resource::pods(), &old, &amended));
    }

    #[test]
    fn what_would_mislead_kubelet_or_fail_to_decode_is_refused() {
        let old = Object::from_json(&pod(Value::Null, Value::Null)).unwrap();
        for new in [
            pod(json!({"kubernetes.io/config.mirror": "x"}), Value::Null),
            pod(json!({"a": 1}), Value::Null),
            pod(json!(["a"]), Value::Null),
            pod(Value::Null, json!([{"status": "True"}])),
            pod(Value::Null, json!([{"type": "a", "status": true}])),
            pod(Value::Null, json!([{"type": "a", "lastProbeTime": "yesterday"}])),
            pod(Value::Null, json!([{"type": "a", "lastProbeTime": "-000001-01-01T00:00:00Z"}])),
        ] {
            let amendment = Object::from_json(&new).and_then(|new| Amendment::between(&Resource::pods(), &old, &new));
            assert!(amendment.is_err(), "{new}");
        }
    }
}
